"""Whole numbers as people type them, alone and in lists."""

import re

import numpy as np
import pytest

from shardplan import ShardplanError
from shardplan.counts import DECIMAL_SUFFIXES, read_count, split_counts


@pytest.mark.parametrize(
    ("count", "spellings"),
    [
        (8192, [8192, np.int16(8192), np.array(8192), " 8192 ", "8,192", "8_192", "8k", "8 K"]),
        (1536, ["1.5k"]),
        (1_048_576, ["1M", "1024k", "1,048,576"]),
        (2500, ["2.5e3", "25E+2"]),
        (None, ["", "8.192", "8.000", "81,92", "0,192", "-8", "0.3k", "8kb", "9e99", 8.0, True]),
    ],
)
def test_spellings_of_one_count(count, spellings):
    assert [read_count(each) for each in spellings] == [count] * len(spellings)


def test_the_size_of_a_data_set_is_decimal():
    spellings = ["15T", "15000b", "1.5e13", "15,000,000,000,000"]
    assert {read_count(each, DECIMAL_SUFFIXES) for each in spellings} == {15 * 10**12}


def counts(text):
    return [read_count(each) for each in split_counts(text, "batch")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("64,128,256,512", [64, 128, 256, 512]),
        ("64,128", [64, 128]),
        ("512, 1k,2k", [512, 1024, 2048]),
        ("1,024", [1024]),
        ("1,048,576", [1_048_576]),
    ],
)
def test_commas_separate_counts_unless_they_can_only_mark_thousands(text, expected):
    assert counts(text) == expected


@pytest.mark.parametrize(("first", "second"), [(8, 192), (16, 384)])
def test_one_number_or_two_is_refused_with_a_way_to_write_each(first, second):
    with pytest.raises(ShardplanError, match="could be one number or two") as refusal:
        counts(f"{first},{second}")
    one, two = re.search(r"write (\d+) for one, or '(.*)' for two", str(refusal.value)).groups()
    assert (counts(one), counts(two)) == ([first * 1000 + second], [first, second])


def test_thousands_inside_a_list_are_refused():
    with pytest.raises(ShardplanError, match="write 1,024 as 1024"):
        counts("512,1,024,2,048")
    assert counts("512,1024,2048") == [512, 1024, 2048]

"""Quantities and element types, as people type and read them."""

import re

import numpy as np
import pytest

from shardplan import ShardplanError, units
from shardplan.hardware.dtypes import canonical_dtype, element_bytes, is_float


@pytest.mark.parametrize(
    ("parse", "expected", "spellings"),
    [
        (units.parse_bytes, 70 * 2**30, ["70GiB", " 70 gib ", "71680MiB", 70 * 2**30]),
        (units.parse_bytes, 80 * 10**9, ["80GB", "80gb", "0.08TB", "8e10 B", np.int64(8e10)]),
        (units.parse_bytes, 2**29, ["0.5GiB", ".5 GiB", "512.MiB", "512\N{NO-BREAK SPACE}MiB"]),
        (units.parse_bytes_per_second, 50e9, ["400Gb/s", "400 Gbps", "400gbps", "400 Gbit/s"]),
        (units.parse_bytes_per_second, 50e9, ["50GB/s", "50 GBps", "50 gbytes/s", "0.4Tb/s"]),
        (units.parse_bytes_per_second, 2**30, ["1GiB/s", "8 Gibit/s"]),
        (units.parse_bytes, 80 * 10**9, ["80G", "80 g", "80000M"]),
        (units.parse_bytes, 70 * 2**30, ["70Gi"]),
        (units.parse_network_rate, 50e9, ["400G", "400g", "400 Gb", "400GbE", "400Gbit", "0.4T"]),
        (units.parse_network_rate, 50e9, ["400Gb/s", "50GB/s"]),
        (units.parse_seconds, 120, ["120s", "2m", "2 min", "120 seconds", 120, np.float32(120)]),
        (units.parse_seconds, 5400, ["1.5h"]),
        (units.parse_flops, 989e12, ["989 TFLOP/s", "989TFLOPS", "0.989 pflops"]),
        (units.parse_seconds, 5e-6, ["5us", "5 \N{MICRO SIGN}s", "0.005ms", "5000 NS", "5e-6s"]),
        (units.parse_seconds, 5e-6, ["5 \N{GREEK SMALL LETTER MU}s"]),
    ],
)
def test_spellings_of_one_quantity(parse, expected, spellings):
    for text in spellings:
        assert parse(text, "it") == pytest.approx(expected, rel=1e-12), text


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (units.parse_bytes, "70", "has no unit; write one, as in 70GiB"),
        (units.parse_bytes, 70.5, "has no unit"),
        (units.parse_bytes, "70 Gig", "has an unknown unit; write it like 70GiB"),
        (units.parse_bytes, "-1GiB", "is not a number with a unit"),
        (units.parse_bytes, "", "is not a number with a unit"),
        (units.parse_bytes, "1,5 GiB", "has a comma, which could mark decimals or thousands"),
        (units.parse_bytes, "1,500GiB", "has a comma, which could mark decimals or thousands"),
        (units.parse_bytes, True, "is not a number with a unit"),
        pytest.param(units.parse_bytes, "9" * 305 + "GiB", "is not a number", id="overflow"),
        (units.parse_bytes_per_second, "400", "has no unit; write one, as in 400Gb/s"),
        (units.parse_bytes_per_second, "400Gb/h", "has an unknown unit"),
        (units.parse_bytes_per_second, "450G", "could be bits or bytes"),
        (units.parse_network_rate, "400GB", "could be bits or bytes"),
        (units.parse_network_rate, "400gb", "could be bits or bytes"),
        (units.parse_seconds, "30", "has no unit"),
        (units.parse_seconds, -1, "is not a number with a unit"),
        (units.parse_bytes_per_second, "400gb/s", "could be bits or bytes"),
        (units.parse_bytes_per_second, "400GBPS", "could be bits or bytes"),
        (units.parse_flops, "989 GB", "has an unknown unit; write it like 989 TFLOP/s"),
        (units.parse_seconds, "5 weeks", "has an unknown unit; write it like 5us"),
    ],
)
def test_a_bad_quantity_is_named_and_quoted(parse, text, message):
    with pytest.raises(ShardplanError, match=re.escape(f"the figure {text!r} {message}")):
        parse(text, "the figure")


def test_sizes_show_in_gib_unless_that_hides_them():
    shown = [units.show_bytes(size) for size in (2**41, 2**29, 5 * 2**20, 2048, 12)]
    assert shown == ["2,048.00 GiB", "0.50 GiB", "5.00 MiB", "2.00 KiB", "12 B"]


def test_a_size_shown_rounded_up_is_enough_when_typed_back():
    for size in (2 ** np.random.default_rng(0).uniform(0, 44, 500)).astype(int).tolist():
        typed = units.parse_bytes(units.show_bytes(size, round_up=True), "memory")
        assert size <= typed <= 1.1 * size + 1


def test_times_show_four_digits():
    shown = [units.show_seconds(each) for each in (1234.4, 1.5, 0.012346, 2e-6, 4e-8, 0)]
    assert shown == ["1234 s", "1.500 s", "12.35 ms", "2.000 us", "40 ns", "0"]
    assert units.show_seconds(23456.7) == "23457 s"


@pytest.mark.parametrize("name", ["float16", "float32", "float64", "int8", "uint32", "bool"])
def test_element_types_agree_with_numpy(name):
    dtype = np.dtype(name)
    assert {canonical_dtype(each) for each in (name.upper(), dtype, dtype.type)} == {name}
    assert (element_bytes(name), is_float(name)) == (dtype.itemsize, dtype.kind == "f")


def test_element_types_have_their_usual_short_names():
    written = ("BF16", "torch.bfloat16", "half", "fp32", "long")
    expected = ["bfloat16", "bfloat16", "float16", "float32", "int64"]
    assert list(map(canonical_dtype, written)) == expected

"""Dynamic sizes against plain integers at every size in their ranges."""

import copy
import itertools
import operator
import random

import pytest

from shardplan import ShardplanError
from shardplan.sizes import Range, common_factor, dynamic, multiple, parse_size, smallest

SIZES = {"batch": dynamic(Range("batch", 4, 16, 4)), "seq": dynamic(Range("seq", 6, 30, 6))}
POINTS = [
    {"batch": batch, "seq": seq}
    for batch, seq in itertools.product(range(4, 17, 4), range(6, 31, 6))
]


def random_expression(rng, depth=3):
    if not depth:
        return rng.choice(["batch", "seq", "2", "3", "8"])
    sign = rng.choice(["+", "*", "//"])
    right = rng.choice("234") if sign == "//" else random_expression(rng, rng.randrange(depth))
    return f"({random_expression(rng, depth - 1)}{sign}{right}{rng.choice(['', '', '-0'])})"


@pytest.mark.parametrize("seed", range(60))
def test_arithmetic_holds_at_every_size(seed):
    rng = random.Random(seed)
    text, other = random_expression(rng), random_expression(rng, 1)
    size, values = eval(text, {}, SIZES), [eval(text, {}, point) for point in POINTS]
    assert (smallest(size), int(size)) == (values[0], values[-1])
    assert [eval(repr(size), {}, point) for point in POINTS] == values
    assert parse_size(repr(size), SIZES) == parse_size(text, SIZES) == size == copy.deepcopy(size)
    for count in range(2, 13):
        assert (size % count == 0) == (multiple(size) % count == 0)
        assert size % count != 0 or all(value % count == 0 for value in values)
    if (second := eval(other, {}, SIZES)) and min(values):
        shared = repr(common_factor(size, second))
        assert not any(eval(f"{text}%({shared})+{other}%({shared})", {}, each) for each in POINTS)


def test_what_is_multiplied_in_divides_out():
    batch, seq = SIZES.values()
    assert batch * (seq + 1) * 64 // (seq + 1) // batch == 64
    assert (seq - 2) // 2 + 1 == seq // 2 and repr(seq // 2 - 1) == "seq//2-1"
    assert batch != 16 and operator.index(batch) == 16


@pytest.mark.parametrize("text", ["seq/2", "open('x')", "9**9**9", "1//0", "", "(" * 500])
def test_anything_but_arithmetic_is_refused(text):
    with pytest.raises(ShardplanError, match="is unclear"):
        parse_size(text, SIZES)

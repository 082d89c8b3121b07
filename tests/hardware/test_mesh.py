"""Meshes as people type them, and their groups against a plain enumeration of ranks."""

import itertools
import math
import re
from collections import Counter

import pytest

from shardplan import ShardplanError
from shardplan.hardware.mesh import Group, Mesh, factorisations, parse_mesh
from tests.shards import devices, peers


@pytest.mark.parametrize("sizes", [(7,), (2, 8), (8, 2), (3, 4), (2, 3, 4), (4, 1, 2), (2,) * 4])
def test_a_group_is_the_worst_placed_of_those_that_its_axes_form(sizes):
    ranks = {device: rank for rank, device in enumerate(devices(sizes))}
    for count in range(len(sizes) + 1):
        for axes in itertools.combinations(range(len(sizes)), count):
            groups = {tuple(map(ranks.get, peers(device, axes, sizes))) for device in ranks}
            size = len(ranks) // len(groups)
            for per_node in (1, 3, 4, 8):
                placed = [Counter(rank // per_node for rank in group) for group in groups]
                fewest = min(min(members.values()) for members in placed)
                expected = Group(size, max(map(len, placed)), fewest)
                assert Mesh.unnamed(sizes).group(axes[::-1], per_node) == expected


@pytest.mark.parametrize("count", [2, 6, 7, 12, 16, 30])
def test_the_searched_meshes_are_every_factorisation_into_up_to_three_axes(count):
    tuples = (itertools.product(range(2, count + 1), repeat=axes) for axes in (1, 2, 3))
    expected = [sizes for sizes in itertools.chain(*tuples) if math.prod(sizes) == count]
    found = [mesh.sizes for mesh in factorisations(count)]
    assert sorted(found) == sorted(expected)
    assert list(map(len, found)) == list(map(len, expected))


def test_one_device_has_one_mesh():
    assert [mesh.sizes for mesh in factorisations(1)] == [(1,)]


@pytest.mark.parametrize(
    ("shown", "spellings"),
    [
        ("x=2,y=4", ["2x4", "2X4", " 2 x 4 ", "2,4", "2\N{MULTIPLICATION SIGN}4", (2, 4), [2, 4]]),
        ("dp=2,tp=4", ["dp=2,tp=4", "dp = 2, tp = 4", {"dp": 2, "tp": 4}]),
        ("x=8", ["8", 8]),
        ("x=2,y=1,z=2,axis3=2", ["2x1x2x2"]),
    ],
)
def test_spellings_of_one_mesh(shown, spellings):
    assert {str(parse_mesh(each, 8)) for each in [*spellings, shown]} == {shown}


@pytest.mark.parametrize(
    ("message", "meshes"),
    [
        ("is not a list of positive sizes", ["", "2x", "two", "0x8", "-2x-4", (), (2.0, 4), None]),
        ("needs a different name for each axis", ["dp=2,dp=4", "dp=2,DP=4", "dp=2,4"]),
        ("4x4 holds 16 devices but the cluster has 8", ["4x4", {"dp": 4, "tp": 4}]),
        ("multiply to 8, such as 8, 4x2", ["3"]),
    ],
)
def test_a_bad_mesh_is_refused(message, meshes):
    for mesh in meshes:
        with pytest.raises(ShardplanError, match=re.escape(message)):
            parse_mesh(mesh, 8)

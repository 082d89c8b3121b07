"""Collectives on TPU slices, against the links that jax-ml/scaling-book says each slice has."""

import json

import pytest

import shardplan as sp
from shardplan.hardware.collectives import collective_cost
from shardplan.hardware.mesh import Group
from tests.models import chain

LINK_BYTES_PER_SECOND = {"v4": 45e9, "v5e": 45e9, "v5p": 90e9, "v6e": 90e9}


def cost(cluster, kind, members):
    return collective_cost(cluster, kind, Group(members, 1, members))


@pytest.mark.parametrize(
    ("chip", "devices", "members", "links"),
    [
        ("v5e", 16, 4, 1),  # 4x4: a line
        ("v5e", 16, 16, 2),  # two lines
        ("v6e", 64, 64, 2),  # 8x8
        ("v5e", 128, 8, 1),  # 8x16: the short side is a line, and the long side a ring
        ("v5e", 128, 16, 2),
        ("v5e", 128, 128, 3),
        ("v6e", 256, 256, 4),
        ("v5e", 256, 4, 1),  # part of a side
        ("v4", 8, 8, 3),  # 2x2x2: three lines
        ("v5p", 32, 32, 3),  # 2x4x4
        ("v5p", 64, 4, 2),  # 4x4x4: every side is a ring
        ("v4", 64, 64, 6),
        ("v5p", 128, 128, 6),
        ("v4", 64, 2, 1),
    ],
)
def test_a_gather_comes_in_over_two_links_for_a_ring_and_one_for_a_line(
    chip, devices, members, links
):
    cluster = sp.Cluster.preset(chip, devices)
    rate = links * LINK_BYTES_PER_SECOND[chip] * cluster.link.fit.efficiency
    seconds_per_byte = cost(cluster, "all_gather", members).seconds_per_byte
    assert seconds_per_byte == pytest.approx((1 - 1 / members) / rate)


def test_the_books_profile_of_a_gather_on_a_small_slice():
    """It reports 680 us for bfloat16[2048, 8192], along the side of 4 of an 8x4 slice."""
    gather = cost(sp.Cluster.preset("v5e", 32), "all_gather", 4)
    assert gather.seconds(2048 * 8192 * 2) == pytest.approx(680e-6, rel=0.1)


@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter", "all_to_all"])
@pytest.mark.parametrize(
    ("devices", "wraparound", "ratio"), [(16, "always", 0.5), (256, "never", 2)]
)
def test_a_file_states_the_wrap_around_links(tmp_path, kind, devices, wraparound, ratio):
    text = f'preset = "tpu-v5e"\ndevices = {devices}\n[link]\nwraparound = "{wraparound}"'
    (tmp_path / "slice.toml").write_text(text)
    stated, preset = sp.Cluster.load(tmp_path / "slice.toml"), sp.Cluster.preset("v5e", devices)
    expected = ratio * cost(preset, kind, 16).seconds_per_byte
    assert cost(stated, kind, 16).seconds_per_byte == pytest.approx(expected)


def test_a_cluster_says_which_links_it_lacks():
    small, long, pod = (repr(sp.Cluster.preset("v5e", devices)) for devices in (64, 128, 256))
    assert "no wrap-around links" in small and "on 1 of its 2 sides" in long and "wrap" not in pod
    assert "no wrap-around links" in repr(sp.Cluster.preset("v5e", 256, per_node=16))


def test_a_plan_that_was_saved_without_the_key_keeps_its_rings(tmp_path):
    content = json.loads(sp.plan(chain(1), sp.Cluster.preset("v5e", 4)).to_json())
    for level in ("link", "network"):
        del content["private"]["cluster"][level]["wraparound"]
    (tmp_path / "plan.json").write_text(json.dumps(content))
    assert sp.Plan.load(tmp_path / "plan.json")._context.cluster.link.wraparound == "always"

"""What must hold of a collective's time, whatever the fitted constants are."""

import itertools
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from shardplan import Cluster
from shardplan.hardware.collectives import CollectiveKind, collective_cost
from shardplan.hardware.mesh import Group
from shardplan.hardware.presets import PRESETS

KINDS = get_args(CollectiveKind)
SIZES = 2.0 ** np.arange(4, 36, 2)
HUGE = 2.0**44  # so that latency doesn't show
GROUPS = [
    Group(nodes * members, nodes, members)
    for nodes, members in itertools.product((1, 2, 3, 8), (1, 2, 3, 8))
    if nodes * members > 1
]
H100 = Cluster.preset("h100", 64)
every_preset = pytest.mark.parametrize(
    "cluster", [Cluster.preset(name, 64, per_node=8) for name in PRESETS], ids=PRESETS
)


def seconds(cluster, kind, group, size=SIZES):
    return collective_cost(cluster, kind, group).seconds(size)


def test_a_group_of_one_is_free():
    assert not any(seconds(H100, kind, Group(1, 1, 1)).any() for kind in KINDS)


@every_preset
def test_more_bytes_take_longer_but_one_message_beats_several(cluster):
    for kind, group in itertools.product(KINDS, GROUPS):
        times = seconds(cluster, kind, group)
        assert times[0] > 0 and (np.diff(times) > 0).all() and (np.diff(times / SIZES) < 0).all()


@every_preset
def test_no_collective_beats_the_wires(cluster):
    for kind, group in itertools.product(KINDS, GROUPS):
        members, card = group.fewest_in_a_node, cluster.network.bytes_per_second
        into_device = 1 - 1 / group.size
        into_node = (1 - 1 / group.nodes) * (members if kind == "all_to_all" else 1)
        rate = cluster.link.bytes_per_second + card * (group.nodes > 1)
        least = SIZES * max(into_device / rate, into_node / (card * members))
        assert (seconds(cluster, kind, group) > least).all()


@every_preset
def test_an_all_reduce_costs_more_than_one_of_its_halves_and_no_more_than_both(cluster):
    for group in GROUPS:
        whole, scatter, gather = (
            seconds(cluster, kind, group, HUGE)
            for kind in ("all_reduce", "reduce_scatter", "all_gather")
        )
        assert gather == scatter < whole <= scatter + gather


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_group_that_crosses_nodes_feels_the_network(kind):
    slow, inside, across = (
        Cluster.preset("h100", 64, network="50Gb/s"),
        Group(8, 1, 8),
        Group(8, 8, 1),
    )
    assert (seconds(slow, kind, inside) == seconds(H100, kind, inside)).all()
    assert (seconds(H100, kind, across) > seconds(H100, kind, inside)).all()
    ratio = seconds(slow, kind, across, HUGE) / seconds(H100, kind, across, HUGE)
    assert ratio == pytest.approx(8, rel=0.01)


@pytest.mark.parametrize("members", [1, 2, 4])
def test_across_nodes_a_gather_uses_every_members_card_and_an_all_to_all_one(members):
    group = Group(8 * members, 8, members)
    for kind, cards in (("all_gather", members), ("all_to_all", 1)):
        assert HUGE / seconds(H100, kind, group, HUGE) == pytest.approx(cards * 50e9, rel=0.15)


def test_on_a_full_mesh_a_pair_has_one_link_of_the_seven():
    direct = Cluster.preset("mi300x", 8)
    switched = replace(direct, link=replace(direct.link, topology="switch"))
    for members, slowdown in ((2, 7), (8, 1)):
        group = Group(members, 1, members)
        times = [seconds(each, "all_gather", group, HUGE) for each in (direct, switched)]
        assert times[0] == pytest.approx(slowdown * times[1], rel=1e-3)


def test_on_a_torus_one_ring_has_half_the_links_of_the_plane():
    torus = Cluster.preset("tpu-v5e", 256)
    ring, plane = (
        seconds(torus, "all_gather", Group(size, 1, size), HUGE) / (1 - 1 / size)
        for size in (16, 256)
    )
    assert ring == pytest.approx(2 * plane, rel=1e-3)

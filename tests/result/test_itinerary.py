"""A saved plan, read back as the steps that an engine follows."""

import random
from collections import Counter

import pytest

import shardplan as sp
from shardplan.result.itinerary import Itinerary
from tests.planner.random_graphs import random_graph, random_request


@pytest.mark.parametrize("seed", range(12))
def test_its_steps_join_up_and_are_the_plans_collectives(seed):
    rng = random.Random(seed)
    graph = random_graph(rng)
    cluster, request = random_request(rng, graph)
    plan = sp.plan(graph, cluster, **request | {"pins": {}})
    itinerary, moves = Itinerary(plan), []
    assert itinerary.found.point.cost == round(plan.step_seconds * 1e9)
    reads = [read for each in itinerary.operators.values() for read in each.reads]
    for read in [*reads, *itinerary.outputs.values()]:
        tensor = itinerary.tensors[read.tensor]
        at = tensor.stops["source"]
        for move in (*tensor.to_held, *tensor.to_shared.forward, *read.trips.forward):
            assert move.source == at
            at = move.target
        assert at == read.layout
        moves += [(read.tensor, move) for trip in read.trips for move in trip]
    for name, tensor in itinerary.tensors.items():
        trips = (tensor.to_held, *tensor.to_shared, tensor.update)
        moves += [(name, move) for trip in trips for move in trip]
    listed = Counter()
    for each in plan.collectives:
        listed[each["tensor"], each["kind"], each["bytes"]] += each["count"]
    found = Counter((name, move.kind, move.buffer_bytes) for name, move in moves if move.ticks)
    assert not found - listed
    inside_operators = {plan.operators[name]["type"] for name, *_ in listed - found}
    assert inside_operators <= {"Softmax", "LayerNorm", "RMSNorm"}

"""The priced overlap of parameters' traffic, against a simulation with two streams."""

import random

import pytest

import shardplan as sp
from tests.cost.two_streams import Streams, simulated_seconds
from tests.models import llama


def random_job(rng, folder):
    """A model, a cluster of some nodes, and each device's sequences."""
    width, devices = rng.choice([2048, 4096, 8192]), rng.choice([8, 16, 32, 64])
    sizes = {"hidden_size": width, "intermediate_size": width * rng.choice([3, 4])}
    sizes |= {"num_hidden_layers": rng.choice([12, 24, 32]), "num_attention_heads": width // 128}
    sizes |= {"vocab_size": rng.choice([32_000, 64_000, 128_000]), "num_key_value_heads": 8}
    batch, seq = devices * rng.choice([1, 2, 4]), rng.choice([512, 2048, 8192])
    graph = llama(folder, batch, seq, max_position_embeddings=seq, **sizes)
    return graph, sp.Cluster.preset(rng.choice(["h100", "a100-80gb", "b200"]), devices)


def random_plan(seed, folder):
    """Odd seeds are recipes. Even ones are solved, under a random limit on memory."""
    rng = random.Random(seed)
    graph, cluster = random_job(rng, folder)
    if seed % 2:
        recipe = {"tp": rng.choice([1, 1, 2, 8]), "zero": rng.choice([0, 1, 2, 3])}
        recipe |= {"micro_batch": rng.choice([None, 1]), "recompute": rng.choice(["none", "full"])}
        return sp.estimate(graph, cluster, **recipe)
    least, most = (sp.estimate(graph, cluster, zero=zero).peak_memory_bytes for zero in (3, 0))
    memory = least + int(rng.random() ** 2 * (most - least))
    return sp.plan(graph, cluster, mesh=(cluster.devices,), memory=memory, gap="5%", zero=None)


@pytest.mark.filterwarnings("ignore:.*memory")
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sample(*range(1, 16, 2), 0, 2, 4)
def test_a_priced_step_is_within_3_percent_of_its_events(seed, tmp_path):
    plan = random_plan(seed, tmp_path)
    assert plan.step_seconds == pytest.approx(simulated_seconds(plan), rel=0.03)


@pytest.mark.filterwarnings("ignore:.*memory")
def test_a_layer_whose_weights_travel_unalike_is_priced_too_slowly(tmp_path):
    """Here only attention's weights travel, and the MLP's share of the compute goes unused."""
    plan = random_plan(58, tmp_path)
    assert 1 < plan.step_seconds / simulated_seconds(plan) < 1.14


def test_the_streams_on_a_case_worked_by_hand():
    streams = Streams()
    short, long = streams.send(10), streams.send(100)
    streams.compute(45)  # at nine tenths of its pace
    assert (streams.now, short[0], long[0]) == pytest.approx((50, 0, 60))
    streams.wait(long)
    streams.compute(45)
    assert streams.now == pytest.approx(155)

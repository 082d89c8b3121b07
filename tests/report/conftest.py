"""Small plans of every kind, made once."""

import pytest

import shardplan as sp
from tests.models import chain, h100, llama
from tests.report.drawings import HOSTILE


@pytest.fixture(scope="session")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    graph = llama(folder, batch=16, num_hidden_layers=6)
    experts = llama(folder, model_type="mixtral", num_local_experts=4)
    hostile = sp.Graph(HOSTILE)
    weight = hostile.parameter(f"{HOSTILE}.0.weight", (4096, 4096))
    hostile.op("MatMul", hostile.input(f"{HOSTILE} in", (512, 4096)), weight, name=HOSTILE)
    return {
        "searched": sp.plan(chain(2), h100(8), mesh="2x4", memory="72MiB"),
        "llama": sp.estimate(graph, h100(8), tp=2, zero=3),
        "pipelined": sp.estimate(graph, h100(8), tp=2, pp=2, recompute="full"),
        "experts": sp.estimate(experts, h100(4), ep=4, memory="20MiB"),
        "inference": sp.estimate(chain(2), h100(1), inference=True),
        "hostile": sp.plan(hostile, h100(4), mesh="2x2"),
    }


@pytest.fixture(params=["searched", "llama", "pipelined", "experts", "inference", "hostile"])
def plan(plans, request):
    return plans[request.param]

"""A coarse bound is never above a plan from the real tables, and is seldom far below."""

import math
import random
from dataclasses import replace

import pytest

import shardplan as sp
from shardplan.engines.registry import find_engine
from shardplan.planner.preparation import tables_for
from shardplan.request.checking import plan_request
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.search.baselines import BEST_RECIPE, Tuner, baselines_of
from shardplan.search.candidate_bounds import CandidateBounds, ProvenBounds
from shardplan.search.search import CandidateSearch, free_search
from tests.models import h100, llama, mlps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
MODELS = [{}, {"tie_word_embeddings": True}, {"model_type": "gpt2"}, EXPERTS, EXPERTS]
SEARCHED = {"pp": "auto", "micro_batch": "auto"}
REQUESTS = [
    SEARCHED,
    SEARCHED | {"tp_overlap": True},
    SEARCHED | {"dp_overlap": False, "optimizer": "muon"},
    SEARCHED | {"zero": 1, "recompute": "selective"},
    SEARCHED | {"lora": 8, "weights": "int8"},
    SEARCHED | {"offload": "optimizer,activations", "precision": "bf16-autocast"},
    SEARCHED | {"inference": True},
    SEARCHED | {"tp": 2},
    {"allow_uneven": True, "objective": "dpo"},
    {"decode": True, "context": 2048},
    {"decode": True, "context": 512, "target": "vllm"},
    {"target": "torch", "micro_batch": "auto"},
    {"target": "jax", "micro_batch": "auto"},
    {"target": "megatron", "tp_overlap": True},
    {"target": "torchtitan"},
    SEARCHED | {"framework": "megatron-2022"},
    {"target": "transformers", "backend": "fsdp2"},
]


def tables_of(graph, cluster, **options):
    target = find_engine(options["target"]) if "target" in options else None
    return tables_for(graph, cluster, plan_request(graph, cluster, target, options))


def bound_and_plan(scope, candidate):
    """A search of one candidate has no rivals to rule out, so it uses no coarse bound."""
    bounds = CandidateBounds(scope, ProvenBounds())
    while candidate not in bounds.coarse:
        bounds.add_coarse_bounds([each for each in scope.candidates if each[1:3] == candidate[1:3]])
    best = CandidateSearch(replace(scope, candidates=[candidate])).likely_best()
    return bounds.quick[candidate], best


def random_tables(rng, folder, options):
    width, batch = rng.choice([256, 2048]), rng.choice([4, 16, 48])
    sizes = {
        "hidden_size": width,
        "num_hidden_layers": rng.choice([3, 4]),
        "vocab_size": 16 * width,
    }
    model = rng.choice(MODELS)
    sizes |= {} if model.get("model_type") == "gpt2" else {"intermediate_size": 4 * width}
    graph = llama(folder, batch, rng.choice([128, 1024]), **model, **sizes)
    if rng.random() < 0.15:
        graph = mlps([rng.choice([512, 8192]) for _ in range(4)], batch)
    device = rng.choice(["h100", "h100", "rtx4090", "tpu-v5e", "mi300x"])
    cluster = sp.Cluster.preset(device, rng.choice([4, 8, 12, 16]), per_node=rng.choice([4, 8]))
    return tables_of(graph, cluster, **options)


@pytest.mark.parametrize("seed", range(4 * len(REQUESTS)))
@pytest.mark.sample(0, 11, 13)
def test_no_plan_beats_a_coarse_bound(tmp_path, seed):
    rng, tables = random.Random(seed), None
    while tables is None:
        try:
            tables = random_tables(rng, tmp_path, REQUESTS[seed % len(REQUESTS)])
            scopes = [Tuner(tables).scope(baselines_of(tables)[BEST_RECIPE])]
            if not isinstance(tables.step.request.target, RecipeEngine):
                scopes.append(free_search(tables).scope)
        except sp.ShardplanError:  # the request doesn't suit that model or device
            tables = None
    for scope in (each for each in scopes if each.candidates):
        candidate = rng.choice([each for each in scope.candidates if len(each.mesh.sizes) <= 3])
        bound_ns, best = bound_and_plan(scope, candidate)
        assert bound_ns <= (best.step_ns if best else math.inf)
        if best:
            effort = replace(scope.effort, limit_bytes=best.peak_bytes * rng.uniform(0.5, 1))
            bound_ns, best = bound_and_plan(replace(scope, effort=effort), candidate)
            assert bound_ns <= (best.step_ns if best else math.inf)


@pytest.mark.parametrize("memory", ["76GiB", "12GiB"])
def test_it_is_close_enough_to_spare_nearly_every_table(memory):
    tables = tables_of(sp.load("llama3-1b", batch=16, seq=8192), h100(16), memory=memory)
    search = free_search(tables)
    result = search.run()
    assert result.best.step_ns <= 1.01 * result.bound_ns and not result.left_out
    assert len(result.tried) < len(search.scope.candidates) / 5


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample(1)
def test_what_a_search_proves_of_each_candidate_holds(tmp_path, seed):
    """Also where some of its schedules were ruled out before it was priced."""
    rng = random.Random(seed)
    tables = random_tables(rng, tmp_path, SEARCHED)
    for scope in (
        free_search(tables).scope,
        Tuner(tables).scope(baselines_of(tables)[BEST_RECIPE]),
    ):
        result = CandidateSearch(scope).run()
        bounds = result.proven.bounds
        for candidate in {*result.tried[:4], *sorted(bounds, key=bounds.get)[:2]}:
            best = CandidateSearch(replace(scope, candidates=[candidate])).likely_best()
            assert bounds[candidate] <= (best.step_ns if best else math.inf)

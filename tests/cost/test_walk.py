"""A plan's time, memory and collectives, against a plain walk over its operators and tensors."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
from msgspec import structs

import shardplan as sp
from shardplan.hardware.kernels import Kernel, kernel_seconds
from shardplan.request.profiles import Profile
from shardplan.result.readout import Readout
from shardplan.result.restore import restored
from tests.cost.walk import Walk
from tests.models import saved
from tests.random_graphs import random_graph, random_layers, random_request

LLAMA = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
GPT2 = {"model_type": "gpt2", "vocab_size": 4099, "n_embd": 768, "n_layer": 2, "n_head": 12}


def assert_walks_alike(plan, micro_batch=None):
    """The plan's layouts are priced again as the walk takes them."""
    assert plan.fits
    request = replace(plan._context.request, framework=Profile(), dp_overlap=False)
    plan = structs.replace(plan, _context=structs.replace(plan._context, request=request))
    walk, (solution, stages) = Walk(plan, micro_batch), restored(plan)
    priced = Readout(solution, stages)
    assert solution.step_ns == sum(walk.ns.values())
    for kind, ns in walk.ns.items():
        assert priced.seconds_by_kind()[kind] == ns / 1e9
    worst = max(walk.memory, key=lambda by_kind: sum(by_kind.values()))
    assert priced.memory_bytes_by_kind() == worst
    assert solution.peak_bytes == sum(worst.values())
    listed = Counter()
    for each in priced.collectives():
        key = (each["phase"], each["tensor"], each["kind"], tuple(each["axes"]), each["bytes"])
        listed[key] += each["count"]
    assert listed == walk.collectives


def tight_plan(graph, cluster, memory, **request):
    """In so much memory, or in the least that would do. A slower plan walks as well."""
    request["gap"] = "100%"
    try:
        return sp.plan(graph, cluster, memory=memory, **request)
    except sp.NoPlanFitsError as error:
        return sp.plan(graph, cluster, memory=error.least_memory_bytes, **request)


def check_loose_and_tight(graph, cluster, share, at_size=lambda parts: None, **request):
    """The quickest plan, then one in a share of its memory. `at_size` builds a micro-batch."""
    loose = sp.plan(graph, cluster, **request)
    tight = tight_plan(graph, cluster, int(share * loose.peak_memory_bytes), **request)
    for plan in (loose, tight):
        assert_walks_alike(plan, at_size(plan.micro_batches))


def language_model(folder, config, batch, seq):
    """A function from a number of micro-batches to the model of one."""
    path = saved(folder, config)
    return lambda parts: sp.load(path, batch=batch // parts, seq=seq)


@pytest.mark.parametrize("seed", range(50))
@pytest.mark.sample(*range(16))
def test_random_graphs(seed):
    rng = random.Random(seed)
    graph = random_graph(rng)
    cluster, request = random_request(rng, graph)
    check_loose_and_tight(graph, cluster, rng.uniform(0.6, 0.95), **request)


@pytest.mark.parametrize(
    ("config", "mesh", "options"),
    [
        (LLAMA, (8,), {}),
        (LLAMA, (2, 4), {"zero": 3, "precision": "bf16-autocast"}),
        (LLAMA, (4,), {"inference": True}),
        (LLAMA | {"tie_word_embeddings": True}, (4,), {"freeze": "*.0.*", "optimizer": "sgd"}),
        (GPT2, (2, 3), {"pins": {"transformer.h.0.attn": [[2, 1, 3]] * 3}}),
        (GPT2, (4,), {"zero": 2, "optimizer": "momentum", "gradients": "float32"}),
    ],
)
@pytest.mark.sample(0, 3)
def test_language_models(tmp_path, config, mesh, options):
    at_size = language_model(tmp_path, config, 4, 512)
    cluster = sp.Cluster.preset("h100", math.prod(mesh), per_node=4)
    check_loose_and_tight(at_size(1), cluster, 0.9, at_size, mesh=mesh, **options)


@pytest.mark.parametrize("seed", [29, 111, 224, 235, 300])
def test_random_graphs_that_recompute(seed):
    """Among them views of inputs, outputs that run again, and an input that a later layer keeps."""
    rng = random.Random(seed)
    graph = random_graph(rng)
    cluster, request = random_request(rng, graph)
    for mode in ("selective", "full"):
        plan = sp.plan(graph, cluster, recompute=mode, gap="100%", **request)
        assert plan.recomputed
        assert_walks_alike(plan)


@pytest.mark.parametrize("seed", range(4))
def test_random_layers_in_micro_batches(seed):
    rng, graph = random.Random(seed), random_layers(seed, 24)
    _, request = random_request(rng, graph)
    mesh, size = rng.choice([(2,), (4,)]), rng.choice([1, 2, 3])
    request |= {"mesh": mesh, "pins": {}, "micro_batch": size, "zero": rng.choice([None, 1, 2, 3])}
    cluster = sp.Cluster.preset("h100", math.prod(mesh), per_node=2)
    plan = tight_plan(graph, cluster, 2**20, **request)
    assert plan.micro_batches > 1
    assert_walks_alike(plan, random_layers(seed, 24 // plan.micro_batches))


@pytest.mark.parametrize(
    ("config", "recipe"),
    [
        (LLAMA, {"tp": 2, "zero": 1, "recompute": "full"}),
        (LLAMA, {"cp": 4, "zero": 2, "recompute": "full"}),
        (LLAMA, {"cp": 4, "inference": True}),
        (GPT2, {"tp": 2, "zero": 3, "recompute": "selective", "sequence_parallel": False}),
        (MIXTRAL, {"ep": 2, "zero": 1, "recompute": "selective"}),
    ],
)
def test_recipes(tmp_path, config, recipe):
    at_size = language_model(tmp_path, config, 16, 1024 if config is GPT2 else 8192)
    plan = sp.estimate(at_size(1), sp.Cluster.preset("h100", 4), micro_batch=2, **recipe)
    assert plan.micro_batches == 8 // plan.recipe["dp"]
    assert len(plan.recomputed) == 2 * ("recompute" in recipe)
    methods = [m for own in plan.operators.values() for m in own.get("context_parallel", ())]
    assert methods == ["ring"] * 2 * ("cp" in recipe)
    assert_walks_alike(plan, at_size(plan.micro_batches))


def test_the_leanest_plan_turns_every_knob(tmp_path):
    at_size = language_model(tmp_path, LLAMA | {"tie_word_embeddings": True}, 2, 4096)
    plan = tight_plan(at_size(1), sp.Cluster.preset("h100", 4), 2**20, mesh=(4,))
    assert (plan.micro_batches, plan.loss_chunks) == (2, 8) and plan.recomputed
    assert_walks_alike(plan, at_size(2))


def test_an_input_with_many_readers_is_held_whole():
    graph = sp.Graph()
    x, mask = graph.input("x", (4096, 4096), requires_grad=True), graph.input("mask", (4096, 4096))
    for _ in range(9):
        x = graph.op("Softmax", graph.op("Mul", x, mask))
    plan = sp.plan(graph, sp.Cluster.preset("h100", 4), mesh=(4,))
    assert plan.tensors["mask"]["axes"] == [[], []]
    assert_walks_alike(plan)


def test_a_parameter_can_be_an_output():
    graph = sp.Graph()
    x, w = graph.input("x", (4096, 1024)), graph.parameter("w", (1024, 1024))
    graph.output(graph.op("MatMul", x, w), w, graph.parameter("unread", (1024,)))
    assert_walks_alike(sp.plan(graph, sp.Cluster.preset("h100", 4), mesh=(4,), zero=3))


def test_a_value_waits_for_the_first_of_its_readers():
    graph = sp.Graph()
    early = graph.op("Softmax", graph.input("x", (1024, 1024)))
    graph.op("Softmax", graph.input("large", (8192, 8192)))
    graph.op("Add", early, early)
    plan = sp.plan(graph, sp.Cluster.preset("h100", 1))
    assert plan.peak_memory_bytes == 2 * (1024**2 + 2 * 8192**2)
    assert_walks_alike(plan)


def test_a_gathered_copy_outlasts_its_readers_while_a_view_needs_it():
    graph, whole = sp.Graph(), [[1, 1]]
    made = graph.op("Softmax", graph.input("x", (1024, 1024), requires_grad=True), name="made")
    graph.op("GeLU", graph.op("Transpose", made, name="view"), name="reads_view")
    graph.op("Softmax", graph.input("large", (8192, 8192), requires_grad=True))
    graph.op("GeLU", made, name="reads_it")
    pins = {"made": [[4, 1]], "view": whole, "reads_view": whole, "reads_it": whole}
    assert_walks_alike(sp.plan(graph, sp.Cluster.preset("h100", 4), mesh=(4,), pins=pins, gap=0))


def test_a_finished_gradient_joins_a_pending_sum_for_free():
    graph = sp.Graph()
    x = graph.input("x", (4096, 4096), requires_grad=True)
    for name in "qk":
        graph.op("MatMul", x, graph.parameter(f"{name}.w", (4096, 4096)), name=name)
    graph.op("Softmax", x, name="whole")
    pins = {"x": [1, 1], "whole": [[1, 1]]} | {name: [[1, 1], [1, 4]] for name in "qk"}
    plan = sp.plan(graph, sp.Cluster.preset("h100", 4), mesh=(4,), pins=pins, gap=0)
    assert [(each["kind"], each["count"]) for each in plan.collectives] == [("all_reduce", 1)]
    assert_walks_alike(plan)


def test_a_chain_is_one_kernel_each_way_and_keeps_only_its_inputs():
    graph, cluster, size = sp.Graph(), sp.Cluster.preset("h100", 1), 2 * 4096 * 4096
    gate, up = (graph.input(name, (4096, 4096), requires_grad=True) for name in ("gate", "up"))
    graph.op("Mul", graph.op("SiLU", gate), up)
    plan = sp.plan(graph, cluster, framework=Profile())
    forward, backward = Kernel((2 + 1) * size), Kernel((1 + 2 + 2) * size)
    seconds = kernel_seconds(cluster.device, forward) + kernel_seconds(cluster.device, backward)
    assert 0 <= plan.step_seconds - seconds < 2e-9  # each operator's part is rounded up
    assert plan.memory_bytes_by_kind["activations"] == 2 * size


def test_a_gathered_copy_that_waits_behind_a_view_is_an_activation():
    graph = sp.Graph()
    x, w = graph.input("x", (4096, 1024), requires_grad=True), graph.parameter("w", (512, 1024))
    graph.op("MatMul", x, graph.op("Transpose", w, name="turned"), name="product")
    pins = {"w": [4, 1], "turned": [[1, 1]], "product": [[4, 1], [1, 1]]}
    plan = sp.plan(graph, sp.Cluster.preset("h100", 4), mesh=(4,), pins=pins)
    assert plan.memory_bytes_by_kind["activations"] == 2 * (4096 * 1024 // 4 + 512 * 1024)

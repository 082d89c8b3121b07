"""`estimate`, and the same flags as constraints on `plan`."""

import itertools
from collections import Counter

import pytest

import shardplan as sp
from tests.models import chain, h100, llama, mlps

WIDE = {"hidden_size": 1024, "intermediate_size": 4096}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
UP, ATTENTION = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn"


def ways(plan, name):
    """How many ways an operator splits each role."""
    found = Counter()
    for role, size in zip(plan.operators[name]["roles"], plan.mesh, strict=True):
        found[role] = (found[role] or 1) * size
    return {role: count for role, count in found.items() if count > 1}


def runs(plan, tensor):
    """How often each collective moves a tensor in a step."""
    found = Counter()
    for each in plan.collectives:
        if each["tensor"] == tensor:
            found[each["phase"], each["kind"]] += each["count"]
    return found


@pytest.mark.parametrize("entry", [sp.estimate, sp.plan])
def test_every_flag_is_followed(tmp_path, entry):
    flags = {"dp": 2, "tp": 2, "pp": 2, "virtual_stages": 2, "micro_batch": 2, "zero": 1}
    flags |= {"recompute": "full", "schedule": "interleaved"}
    plan = entry(llama(tmp_path, 16, num_hidden_layers=4), h100(8), **flags)
    assert (plan.stages, plan.virtual_stages, plan.micro_batches) == (2, 2, 16 // (2 * 2))
    assert [[name[-1] for name in s["layers"]] for s in plan.pipeline] == [["0", "2"], ["1", "3"]]
    assert ways(plan, UP) == {"batch": 2, "features": 2}
    assert ways(plan, ATTENTION) == {"batch": 2, "heads": 2}
    assert plan.recomputed == {f"model.layers.{number}": "full" for number in range(4)}
    assert plan.tensors["input_ids"]["shape"] == [2 * 2, 128]
    assert runs(plan, f"{UP}.weight")["update", "all_gather"] == 1
    assert runs(plan, f"{UP}.weight")["forward", "all_gather"] == 0


@pytest.mark.parametrize(
    ("flags", "holds"),
    [
        ({"dp": 1}, lambda plan: "batch" not in ways(plan, UP)),
        ({"tp": 2}, lambda plan: ways(plan, UP)["features"] == 2),
        ({"cp": 2}, lambda plan: ways(plan, UP)["sequence"] == 2),
        ({"pp": 2}, lambda plan: (plan.stages, plan.mesh) == (2, [1])),
        ({"virtual_stages": 2}, lambda plan: (plan.stages, plan.virtual_stages) == (2, 2)),
        ({"micro_batch": 1}, lambda plan: plan.micro_batches * ways(plan, UP).get("batch", 1) == 2),
    ],
)
def test_one_flag_alone_binds_the_plan_and_its_baselines(tmp_path, flags, holds):
    plan = sp.plan(llama(tmp_path, 2), h100(2), gap="100%", zero=1, recompute="none", **flags)
    assert holds(plan) and plan.baselines["best recipe"]["fits"]
    for recipe in filter(None, (each["recipe"] for each in plan.baselines.values())):
        own = recipe | {"micro_batch": recipe["micro_batch"] or 2 // recipe["dp"]}
        assert own.items() >= (flags | {"zero": 1, "recompute": "none"}).items()


def test_no_recipe_beats_the_plan_and_each_baseline_is_its_estimate():
    graph = mlps([4096, 8192], batch=2)
    cluster = sp.Cluster.preset("h100", 2, per_node=1, network="100Gb/s")
    memory = int(0.85 * sp.estimate(graph, cluster, zero=1).peak_memory_bytes)
    splits = [{"dp": 2, "zero": stage} for stage in range(4)]
    others = [{"cp": 2, "zero": stage} for stage in range(4)] + [{"pp": 2}]
    others += [{"tp": 2, "sequence_parallel": way} for way in (True, False)]
    splits += [flags | {"micro_batch": size} for flags in others for size in (1, 2)]
    every = [
        sp.estimate(graph, cluster, memory=memory, recompute=mode, **flags)
        for flags, mode in itertools.product(splits, ["none", "selective", "full"])
    ]
    best = min(each.step_seconds for each in every if each.fits)
    assert best > min(each.step_seconds for each in every), "the limit matters"
    plan = sp.plan(graph, cluster, memory=memory, pp="auto")
    assert plan.fits and plan.lower_bound_seconds <= plan.step_seconds <= best
    assert plan.baselines["best recipe"]["step_seconds"] == pytest.approx(best, rel=0.0025)
    for baseline in plan.baselines.values():
        own = sp.estimate(graph, cluster, memory=memory, **baseline["recipe"])
        figures = (baseline[key] for key in ("step_seconds", "peak_memory_bytes", "fits"))
        assert (own.step_seconds, own.peak_memory_bytes, own.fits) == tuple(figures)
    for each in (plan, *every):
        parts = each.seconds_by_kind | {"hidden_communication": 0}
        assert sum(parts.values()) == pytest.approx(each.step_seconds, rel=1e-9)
        assert sum(each.memory_bytes_by_kind.values()) == each.peak_memory_bytes
        assert (parts["bubble"] > 0, parts["recomputation"] > 0) == (
            each.stages > 1,
            bool(each.recomputed),
        )


@pytest.mark.parametrize(
    ("zero", "expected", "bytes_each"),
    [
        (0, {("backward", "all_reduce"): 1}, (2, 2, 12)),
        (1, {("backward", "reduce_scatter"): 1, ("update", "all_gather"): 1}, (2, 2, 3)),
        (2, {("backward", "reduce_scatter"): 8, ("update", "all_gather"): 1}, (2, 0.5, 3)),
        (3, {("backward", "reduce_scatter"): 8, ("forward", "all_gather"): 8}, (0.5, 0.5, 3)),
    ],
)
def test_what_each_zero_stage_sends_and_stores(zero, expected, bytes_each):
    """The first layer's input has no gradient, so only the second gathers its weight again."""
    graph = chain(2, rows=4 * 8 * 16, width=8192)
    plan = sp.estimate(graph, h100(4), micro_batch=16, zero=zero)
    assert runs(plan, "w.0") == expected
    assert runs(plan, "w.1") - runs(plan, "w.0") == Counter(
        {("backward", "all_gather"): 8 * (zero == 3)}
    )
    assert {(each["bytes"], each["group_size"]) for each in plan.collectives} == {(2 * 8192**2, 4)}
    stored = [plan.memory_bytes_by_kind[kind] for kind in ("weights", "gradients", "optimizer")]
    assert stored == [2 * 8192**2 * each for each in bytes_each]


def test_zero_1_overtakes_zero_3_as_micro_batches_grow():
    """Alone, a first layer's weight is gathered once either way, and ZeRO-3 stores less."""
    cluster = sp.Cluster.preset("h100", 4, per_node=1)

    def seconds(micro_batches, zero):
        graph = chain(1, rows=4 * 512 * micro_batches, width=8192)
        return sp.estimate(graph, cluster, micro_batch=512, zero=zero).step_seconds

    assert seconds(1, 3) == seconds(1, 1)
    assert seconds(16, 3) > 4 * seconds(16, 1)
    plan = sp.plan(chain(1, rows=4 * 512 * 16, width=8192), cluster, dp=4, micro_batch=512)
    assert max(each["count"] for each in plan.collectives) == 1


@pytest.mark.parametrize(("recompute", "again"), [("none", 0), ("full", 1)])
def test_tensor_parallelism_has_megatrons_all_reduces(tmp_path, recompute, again):
    """Two each way in a layer, and one each for the embedding and the head.

    A layer that runs again stops before its last product, which no gradient needs.
    """
    graph = llama(tmp_path, 8, 2048, **WIDE)
    flags = {"tp": 2, "micro_batch": 2, "sequence_parallel": False, "recompute": recompute}
    counts = Counter()
    for each in sp.estimate(graph, h100(2), **flags).collectives:
        if each["bytes"] > 4 * 2 * 2048 * 4:  # more than the loss's statistics
            assert (each["kind"], each["bytes"]) == ("all_reduce", 2 * 2 * 2048 * 1024)
            counts[each["phase"]] += each["count"]
    assert counts == {"forward": 4 * (2 * 2 + 1), "backward": 4 * ((2 + again) * 2 + 1)}


@pytest.mark.parametrize(
    ("heads", "kv_heads", "masked", "method", "kinds"),
    [
        (8, 8, True, "all-to-all", {"all_to_all"}),
        (3, 1, True, "gathered", {"all_gather", "reduce_scatter"}),
        (3, 1, False, "ring", {"permute"}),
    ],
)
def test_a_split_sequence_names_its_method(heads, kv_heads, masked, method, kinds):
    graph, length = sp.Graph(), 16384
    x = graph.input("x", (1, length, 512))
    operands = [
        graph.op("MatMul", x, graph.parameter(f"{name}.weight", (512, 128 * count)), name=name)
        for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
    ]
    operands += [graph.input("mask", (length, length), "bool")] * masked
    graph.op("Attention", *operands, heads=heads, causal=True, name="attention")
    plan = sp.estimate(graph, h100(4), cp=4)
    assert plan.operators["attention"]["context_parallel"] == [method]
    assert {kind for name in ("k", "attention") for _, kind in runs(plan, name)} == kinds
    assert {"all-to-all": "for heads", "gathered": "gathers keys", "ring": "round a ring"}[
        method
    ] in " ".join(str(plan).split())
    if method == "ring":
        hops, swaps = 3, 2  # keys go round, and their gradients too; tokens swap before and after
        expected = {("forward", "permute"): hops + swaps, ("backward", "permute"): 2 * hops + swaps}
        assert runs(plan, "attention") == expected


def test_expert_parallelism_splits_the_experts_and_sends_the_tokens(tmp_path):
    graph = llama(tmp_path, 8, 2048, **WIDE, **EXPERTS)
    plain, split = (sp.estimate(graph, h100(4), ep=ep) for ep in (1, 4))
    experts = 2 * 4 * 3 * 1024 * 4096
    assert split.recipe["dp"] == 4 and ways(split, ATTENTION) == {"batch": 4}
    weights = [each.memory_bytes_by_kind["weights"] // 2 for each in (plain, split)]
    assert weights == [plain.parameter_count, plain.parameter_count - experts * 3 // 4]
    sent = Counter()
    for each in split.collectives:
        assert not (".experts." in each["tensor"] and each["kind"] == "all_reduce")
        sent[each["phase"]] += each["count"] * (each["kind"] == "all_to_all")
    assert sent == {"forward": 2 * 2, "backward": 2 * 2}  # there and back, in each layer
    assert all(each["kind"] != "all_to_all" for each in plain.collectives)


def test_a_graph_gets_micro_batches_only_when_asked():
    graph, request = mlps([1024] * 2, batch=4), {"memory": "150MiB", "recompute": "none"}
    with pytest.raises(sp.NoPlanFitsError, match="--micro-batch auto"):
        sp.plan(graph, h100(1), **request)
    assert sp.plan(graph, h100(1), micro_batch="auto", **request).micro_batches == 4


def test_a_graph_gets_stages_only_when_asked():
    """It needs both devices' memory, and a cut sends less than eight split layers do."""
    graph, cluster = chain(8, 2, 8192), sp.Cluster.preset("h100", 2, per_node=1, network="0.1Gb/s")
    request = {"memory": "4.1GiB", "recompute": "none", "gap": "10%"}
    plain, staged = (sp.plan(graph, cluster, pp=pp, **request) for pp in (None, "auto"))
    assert (plain.stages, plain.micro_batches, staged.stages) == (1, 1, 2)
    assert {each["recipe"]["pp"] for each in plain.baselines.values() if each["recipe"]} == {1}


@pytest.mark.parametrize(
    ("sizes", "recipe"),
    [
        (
            {
                "model_type": "gpt2",
                "hidden_size": 384,
                "num_attention_heads": 6,
                "vocab_size": 50257,
            },
            {"tp": 3},
        ),
        ({}, {"tp": 4, "pp": 3}),
    ],
)
def test_listing_only_a_recipes_options_changes_no_price(tmp_path, monkeypatch, sizes, recipe):
    graph = llama(tmp_path, batch=24, seq=1024, num_hidden_layers=3, **sizes)
    own = sp.estimate(graph, h100(24), sequence_parallel=False, **recipe)
    monkeypatch.setattr("shardplan.search.tables.Tables._kept_to", lambda *_: None)
    among_all = sp.estimate(graph, h100(24), sequence_parallel=False, **recipe)
    assert own.step_seconds == among_all.step_seconds
    assert own.peak_memory_bytes == among_all.peak_memory_bytes

"""Which features each engine takes, at what price, and what an exported module says of them."""

import ast
from collections import Counter

import pytest

import shardplan as sp
from tests.models import chain, h100, llama

ENGINES = ["torch", "jax"]


@pytest.fixture(params=ENGINES)
def exported(request, command, tmp_path):
    """Gives the variables of a plan's module that are written without the engine's classes."""

    def export(plan):
        plan.save(tmp_path / "plan.json")
        status, source, errors = command("export", tmp_path / "plan.json", "--to", request.param)
        assert status == 0, errors
        found, wanted = {}, ("MICRO_BATCHES", "RECOMPUTED", "RING_ATTENTION", "LOSS_CHUNKS")
        wanted += ("NARROW_WEIGHTS", "FP8_PRODUCTS", "CONTEXT")
        for each in ast.parse(source).body:
            if isinstance(each, ast.Assign) and each.targets[0].id in wanted:
                exec(ast.unparse(each), {}, found)
        assert source.count("# Your code must") == len(found)
        return found

    return export


def test_a_plain_step_leaves_nothing_to_the_caller(exported):
    assert exported(sp.estimate(chain(2), h100(2))) == {}


def test_a_module_names_micro_batches_and_recomputed_layers(exported, tmp_path):
    graph = llama(tmp_path, num_hidden_layers=3)
    plan = sp.estimate(graph, h100(2), micro_batch=1, zero=1, recompute="selective")
    layers = {f"model.layers.{number}": "selective" for number in range(3)}
    assert exported(plan) == {"MICRO_BATCHES": 4, "RECOMPUTED": layers}


def test_a_module_names_each_ring(exported, tmp_path):
    graph = llama(tmp_path, batch=1, seq=65536, num_key_value_heads=1, num_attention_heads=1)
    plan = sp.estimate(graph, h100(2), cp=2)
    rings = {f"model.layers.{number}.self_attn": (*plan.mesh_axes,) for number in range(2)}
    assert exported(plan) == {"RING_ATTENTION": rings}


def test_a_module_names_a_loss_in_chunks(exported, tmp_path):
    graph = llama(tmp_path, batch=1, seq=8192, vocab_size=65536, num_hidden_layers=1)
    assert exported(sp.plan(graph, h100(1), memory="1GiB")) == {"LOSS_CHUNKS": 8}


def test_a_module_names_narrow_weights_and_a_cache(exported, tmp_path):
    graph = llama(tmp_path, num_hidden_layers=1)
    modules = [f"self_attn.{each}" for each in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    narrow = {f"model.layers.0.{each}_proj.weight": "int4" for each in modules}
    assert exported(sp.estimate(graph, h100(2), lora=8, weights="int4")) == {
        "NARROW_WEIGHTS": narrow
    }
    plan = sp.estimate(graph, h100(2), decode=True, context=64, compute="fp8")
    assert exported(plan) == {"FP8_PRODUCTS": True, "CONTEXT": 64}


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"decode": True, "context": 64}, "a KV cache; export it to vllm"),
        ({"lora": 8, "weights": "int4"}, "int4 weights; plan again"),
        ({"compute": "fp8"}, "FP8 matmuls; plan again"),
        ({"lora": 8}, "adapters of --lora are not among them"),
    ],
)
def test_an_engine_refuses_a_job_that_it_lacks(command, tmp_path, flags, reason):
    sp.estimate(llama(tmp_path), h100(1), **flags).save(tmp_path / "plan.json")
    status, _, errors = command("export", tmp_path / "plan.json", "--to", "mindspore")
    assert status == 2 and reason in " ".join(errors.split())


def test_a_layers_name_stays_text(exported):
    graph, name = sp.Graph(), '"""{0}); raise SystemExit # .0'
    x = graph.op("MatMul", graph.input("x", (8, 8)), graph.parameter(f"{name}.up", (8, 8)))
    graph.op("MatMul", graph.op("GeLU", x), graph.parameter(f"{name}.down", (8, 8)))
    plan = sp.estimate(graph, h100(2), recompute="full")
    assert exported(plan) == {"RECOMPUTED": plan.recomputed} and plan.recomputed


@pytest.mark.parametrize("target", ENGINES)
def test_stages_are_refused(command, tmp_path, target):
    sp.estimate(llama(tmp_path), h100(2), pp=2).save(tmp_path / "plan.json")
    status, _, errors = command("export", tmp_path / "plan.json", "--to", target)
    assert status == 2 and "2 pipeline stages; plan again with --pp 1" in errors
    if target == "torch":  # which runs stages, though its export is of one mesh
        assert sp.plan(llama(tmp_path), h100(2), pp=2, target=target).stages == 2
        return
    with pytest.raises(sp.ShardplanError, match="is one stage; leave out --pp"):
        sp.plan(llama(tmp_path), h100(2), pp=2, target=target)


@pytest.mark.parametrize("target", ENGINES)
def test_an_engine_gets_micro_batches_only_when_asked(tmp_path, target):
    graph = llama(tmp_path, batch=4, seq=32768, num_hidden_layers=1)
    request = {"memory": "1GiB", "recompute": "none", "target": target}
    with pytest.raises(sp.NoPlanFitsError):
        sp.plan(graph, h100(1), pp=None if target == "torch" else "auto", **request)
    assert sp.plan(graph, h100(1), micro_batch="auto", **request).micro_batches > 1


def test_jax_gets_no_batch_of_one():
    with pytest.raises(sp.ShardplanError, match=r"2 or more .* work: .*--micro-batch 2"):
        sp.plan(chain(1, rows=4), h100(2), dp=1, micro_batch=1, target="jax")


def test_mindspore_gets_none(tmp_path):
    with pytest.raises(sp.ShardplanError, match="MindSpore is over one batch"):
        sp.plan(chain(1), h100(2), micro_batch=2, target="mindspore")


@pytest.mark.parametrize(
    ("target", "reductions", "gathers"), [(None, 1, 1), ("torch", 4, 1), ("jax", 4, 4)]
)
def test_how_often_zero_1_communicates_over_four_micro_batches(target, reductions, gathers):
    plan = sp.estimate(chain(1), h100(2), micro_batch=768, zero=1, target=target)
    counts = Counter()
    for each in plan.collectives:
        counts[each["kind"]] += each["count"]
    assert counts == {"reduce_scatter": reductions, "all_gather": gathers}
    sent = sum(each["seconds"] * each["count"] for each in plan.collectives)
    kinds = plan.seconds_by_kind
    assert kinds["communication"] + kinds["hidden_communication"] == pytest.approx(sent)
    assert sum(kinds.values()) - kinds["hidden_communication"] == pytest.approx(plan.step_seconds)

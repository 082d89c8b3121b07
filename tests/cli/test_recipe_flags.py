"""`shardplan estimate`, and the recipe flags of `shardplan plan`, as a user types them."""

import json
import re

import pytest

import shardplan as sp
from tests.models import LLAMA, h100, llama, saved

MODELS = {
    "dense": LLAMA | {"intermediate_size": 766},
    "experts": LLAMA | {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2},
}
COUNTS = ("dp", "tp", "cp", "ep", "pp", "virtual_stages", "micro_batch")

MODELS["top 1"] = MODELS["experts"] | {"num_experts_per_tok": 1}


@pytest.fixture
def run(command, tmp_path):
    def with_flags(verb, flags, model="dense"):
        path = saved(tmp_path, MODELS[model])
        return command(verb, path, "--cluster=h100:4", "--batch=12", "--seq=128", *flags.split())

    return with_flags


def test_an_estimate_is_the_librarys(run, tmp_path):
    flags = "--tp 2 --pp 2 --virtual-stages 2 --micro-batch 3 --zero 2 --recompute full"
    status, out, errors = run("estimate", f"{flags} --no-sequence-parallel --dp 1 --json")
    recipe = {"dp": 1, "tp": 2, "cp": 1, "ep": 1, "pp": 2, "virtual_stages": 2, "micro_batch": 3}
    recipe |= {"zero": 2, "recompute": "full", "sequence_parallel": False}
    own = sp.estimate(sp.load(tmp_path / "model.json", batch=12, seq=128), h100(4), **recipe)
    assert (status, errors, own.recipe) == (0, "", recipe)
    assert json.loads(out) == json.loads(own.to_json())
    assert f"{flags} --no-sequence-parallel" in " ".join(str(own).split())


def test_a_recipe_that_does_not_fit_is_priced(run):
    status, out, _ = run("estimate", "--memory 1MiB")
    assert status == 0 and "Doesn't fit" in out and "Step time" in out


def test_the_flags_reach_the_plan(run):
    flags = "--dp 2 --tp 1 --ep 2 --pp 2 --virtual-stages 1 --micro-batch 2 --zero 1"
    _, out, _ = run("plan", f"{flags} --cp 1 --recompute none --gap 50% --json", "experts")
    plan = json.loads(out)
    recipe = plan["baselines"]["best recipe"]["recipe"]
    assert (plan["stages"], plan["micro_batches"], plan["recomputed"]) == (2, 3, {})
    assert [recipe[flag] for flag in (*COUNTS, "zero")] == [2, 1, 1, 2, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("verb", "flags", "model", "reason"),
    [
        ("estimate", "--dp 4 --tp 2", "dense", "--dp 4 x --tp 2 makes 8, not the 4 devices"),
        ("plan", "--cluster h100:2 --pp 3", "dense", "--pp 3 makes 3, which doesn't divide the 2"),
        ("estimate", "--batch 6", "dense", "--dp 4 doesn't divide the batch of 6"),
        ("estimate", "--micro-batch 2", "dense", "--dp 4 x --micro-batch 2 doesn't divide .* 12"),
        ("estimate", "--cluster h100:3 --tp 3", "dense", "--tp 3 doesn't divide the 8 heads"),
        ("estimate", "--tp 4", "dense", "--tp 4 doesn't divide the 766 features"),
        ("estimate", "--seq 126 --cp 4", "dense", "--cp 4 doesn't divide the sequence of 126"),
        ("estimate", "--seq 127 --tp 2", "dense", "under sequence parallelism, --tp 2 doesn't"),
        ("estimate", "--seq 126 --cp 2", "top 1", "--cp 2 .* multiples of 2 tokens.* of 128"),
        ("estimate", "--micro-batch 2 --allow-uneven", "dense", "--dp 4 x --micro-batch 2"),
        ("estimate", "--ep 4", "experts", "--ep 4 doesn't divide the 2 experts"),
        ("estimate", "--cluster h100:2 --ep 2", "dense", "--ep 2 has no experts to split"),
        ("estimate", "--cluster h100:2 --virtual-stages 2", "dense", "--virtual-stages needs --pp"),
        ("estimate", f"--cluster h100:1 --dp {10**17}", "dense", f"--dp {10**17} makes .*, not"),
    ],
)
def test_a_recipe_that_does_not_divide_gets_the_nearest_that_do(run, verb, flags, model, reason):
    status, out, errors = run(verb, flags, model)
    assert (status, out) == (2, "")
    match = re.fullmatch(f"error: {reason}.*; the nearest that work: (.+)\n", errors)
    assert match, errors
    workload = " ".join(re.findall(r"--(?:cluster|batch|seq) \S+|--allow-uneven", flags))
    for nearest in match[1].split("; "):
        assert nearest and run("estimate", f"{workload} {nearest} --json", model)[::2] == (0, "")


@pytest.mark.parametrize(
    ("verb", "flags", "message"),
    [
        ("estimate", "--tp 0", "--tp is 0; use a whole number"),
        ("estimate", "--tp 1.5", "--tp.*whole number"),
        ("estimate", "--batch 6 --target jax", "the nearest that work: (?!.*--pp)"),
        ("estimate", "--recompute auto", "only plan searches"),
        ("estimate", "--recompute full --inference", "inference has nothing to recompute"),
        ("estimate", "--pp 2 --target jax", "a plan for JAX is one stage"),
        ("plan", "--pp -2", "--pp is '?-2'?; use a whole number"),
        ("plan", "--recompute ful", "did you mean full"),
        ("plan", "--mesh 2", "add --pp 2"),
        ("plan", "--mesh 2 --pp 4", "make 8 devices, but the cluster has 4; use --pp 2"),
    ],
)
def test_other_bad_flags(run, verb, flags, message):
    status, out, errors = run(verb, flags)
    assert (status, out) == (2, "") and re.search(message, errors), errors


@pytest.mark.parametrize("entry", [sp.estimate, sp.plan])
def test_odd_values_in_python_are_refused_by_name(tmp_path, entry):
    graph = llama(tmp_path)
    for value in (-1, 1.5, "two", True, 10**30, float("nan"), [2]):
        for flag in (*COUNTS, "zero", "recompute"):
            with pytest.raises(sp.ShardplanError, match=f"(?i){flag.replace('_', '-')}"):
                entry(graph, h100(4), **{flag: value})

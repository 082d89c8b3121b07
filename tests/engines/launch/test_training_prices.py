"""Overlap, narrow matmuls and power limits, against figures worked out by hand."""

import pytest

import shardplan as sp
from shardplan.request.profiles import Profile
from shardplan.units import show_seconds
from tests.models import chain, h100, llama

TOKENS, WIDTH, FEATURES = 4 * 2048, 4096, 16384
WIDE = {"hidden_size": WIDTH, "intermediate_size": FEATURES, "batch": 4, "seq": 2048}
WIDE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
# Each type's rate on a B200 over bfloat16's, and an element's bytes with its share of a scale.
FORMATS = [("fp8", 2, 1), ("mxfp8", 2, 33 / 32), ("nvfp4", 4, 9 / 16)]


def estimate(graph, devices=4, **options):
    return sp.estimate(graph, h100(devices), target="megatron", **options)


def test_tensor_parallel_traffic_hides_behind_the_matmuls_beside_it(tmp_path):
    graph = llama(tmp_path, **WIDE)
    blocking, overlapped = (estimate(graph, 2, tp=2, tp_overlap=each) for each in (None, True))
    beside = ("layernorm", "o_proj", "down_proj")
    traffic = sum(c["seconds"] for c in blocking.collectives if c["tensor"].endswith(beside))
    saved = blocking.step_seconds - overlapped.step_seconds
    assert saved == pytest.approx(0.9 * traffic, rel=1e-3)  # a tenth never hides
    assert overlapped.seconds_by_kind["hidden_communication"] == pytest.approx(saved, rel=1e-3)
    assert overlapped.peak_memory_bytes == blocking.peak_memory_bytes


def test_an_all_reduce_hides_behind_no_matmul(tmp_path):
    graph, recipe = llama(tmp_path, **WIDE), {"tp": 2, "sequence_parallel": False}
    off, on = (sp.estimate(graph, h100(2), tp_overlap=each, **recipe) for each in (False, True))
    assert on.step_seconds == off.step_seconds and " yes " not in str(on.explain("model.norm"))
    assert "without any --tp-overlap" in " ".join(str(on).split())


def test_no_more_hides_than_the_matmuls_take(tmp_path):
    slow = sp.Cluster.preset("h100", 4, per_node=1)
    plan = sp.estimate(llama(tmp_path, **WIDE), slow, tp=4, target="megatron", tp_overlap=True)
    matmuls = sum(each["seconds"] for each in plan.operators.values() if each["type"] == "MatMul")
    assert 0.5 * matmuls < plan.seconds_by_kind["hidden_communication"] <= matmuls


def test_parameters_traffic_that_does_not_overlap_counts_whole(tmp_path):
    graph = llama(tmp_path, **WIDE)
    hidden, whole = (estimate(graph, zero=1, dp_overlap=each) for each in (None, False))
    traffic = sum(each["seconds"] * each["count"] for each in whole.collectives)
    assert whole.seconds_by_kind["communication"] == pytest.approx(traffic, rel=1e-3)
    assert whole.seconds_by_kind["hidden_communication"] == 0
    assert hidden.step_seconds < whole.step_seconds


@pytest.mark.parametrize(("name", "gain", "size"), FORMATS)
def test_narrow_matmuls_are_quicker_but_pay_for_casts(name, gain, size):
    rows, width = 65536, 4096
    graph, cluster = chain(3, rows, width), sp.Cluster.preset("b200", 1)
    wide, narrow = (
        sp.estimate(graph, cluster, precision=each, framework=Profile()) for each in ("bf16", name)
    )
    matmuls = wide.seconds_by_kind["compute"] / gain
    # Each of 3 inputs and 3 gradients is read in 2 bytes, and written twice.
    casts = 6 * rows * width * (2 + 2 * size) / (7.7e12 * cluster.device.fit.memory_efficiency)
    assert narrow.seconds_by_kind["compute"] == pytest.approx(matmuls + casts, rel=0.015)
    assert f"multiply in {name.upper()}." in str(narrow) and narrow.utilization < wide.utilization


@pytest.mark.parametrize(("name", "size"), [(name, size) for name, _, size in FORMATS])
def test_what_only_narrow_matmuls_keep_is_kept_narrow(tmp_path, name, size):
    def layer_bytes(precision):
        graphs = (llama(tmp_path, **WIDE, num_hidden_layers=layers) for layers in (2, 3))
        cluster = sp.Cluster.preset("b200", 4)
        asked = {"tp": 4, "precision": precision, "framework": Profile(keeps_narrow_inputs=True)}
        two, three = (sp.estimate(each, cluster, **asked) for each in graphs)
        return three.peak_memory_bytes - two.peak_memory_bytes

    # Two norms' results and the MLP's gated product shrink. Attention's result gains a narrow
    # copy, since attention itself still keeps it in 16 bits.
    saved = (2 - size) * (2 * WIDTH + FEATURES) - size * WIDTH
    assert layer_bytes("bf16") - layer_bytes(name.upper()) == TOKENS * saved / 4


def test_a_power_limit_sets_the_pace_of_long_matmuls(tmp_path):
    def seconds(figure, profile, key="power"):
        text = f'preset = "h100"\ndevices = 1\n[device]\n{key} = "{figure}"'
        (tmp_path / "cluster.toml").write_text(text)
        cluster = sp.Cluster.load(tmp_path / "cluster.toml")
        plan = sp.estimate(chain(1, 65536, 16384), cluster, framework=profile)
        return plan.seconds_by_kind["compute"]

    limited = Profile(flops_per_joule=1e12)  # so 989 TFLOP/s take 989 W
    assert seconds("247.25W", limited) == pytest.approx(2 * seconds("989W", limited), rel=1e-3)
    assert seconds("2 kW", limited) == seconds("0 W", limited) == seconds("400W", Profile())
    stated = [seconds("3 PFLOP/s", profile, "flops") for profile in (limited, Profile())]
    assert stated[0] == stated[1]  # the preset's 700 W says nothing of a device with another rate


@pytest.mark.parametrize("chunks", [1, 2])
def test_only_an_interleaved_pipeline_hides_its_transfers(tmp_path, chunks):
    graph = llama(tmp_path, **WIDE, num_hidden_layers=8)
    cluster = sp.Cluster.preset("h100", 2, per_node=1)
    recipe = {"pp": 2, "virtual_stages": chunks, "micro_batch": 1}
    plan = sp.estimate(graph, cluster, target="megatron", **recipe)
    waiting = sp.estimate(graph, cluster, **recipe).seconds_by_kind["communication"]
    shown = 0.1 if chunks > 1 else 1
    assert plan.seconds_by_kind["communication"] == pytest.approx(shown * waiting, rel=1e-3)
    rows = (row for row in str(plan.explain()).splitlines() if " permute " in row)
    assert {" yes " in row for row in rows} == {chunks > 1}


def test_the_search_sees_the_transfers_that_hide(tmp_path):
    graph = llama(tmp_path, **WIDE, num_hidden_layers=8)
    cluster = sp.Cluster.preset("h100", 2, per_node=1)
    asked = {"target": "megatron", "pp": 2, "micro_batch": 1}
    each = [sp.estimate(graph, cluster, virtual_stages=n, **asked).step_seconds for n in (1, 2, 4)]
    plan = sp.plan(graph, cluster, gap=0, **asked)
    assert plan.lower_bound_seconds <= plan.step_seconds <= min(each) < each[0]


@pytest.mark.parametrize("cp", [1, 2])
def test_torchtitan_overlaps_by_a_transform(export, tmp_path, cp):
    asked = {"tp": 2, "cp": cp, "zero": 3, "target": "torchtitan"}
    plain = sp.estimate(llama(tmp_path), h100(2 * cp), **asked)
    plan = sp.estimate(llama(tmp_path), h100(2 * cp), tp_overlap=True, **asked)
    assert export(plan, "torchtitan")[0].recipe == export(plain, "torchtitan")[0].recipe
    calls = [each.export("torchtitan").count("ParallelTransform(") for each in (plain, plan)]
    assert calls == [cp - 1, cp] and plan.step_seconds < plain.step_seconds


def test_a_range_is_given_only_for_jobs_like_the_measured_ones(tmp_path):
    large = llama(tmp_path, **WIDE, num_hidden_layers=30)
    plan = estimate(large, tp=4)
    low, high = plan.step_seconds_range
    assert low < plan.step_seconds < high and f"to {show_seconds(high)}, to judge" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json").step_seconds_range == [low, high]
    others = [estimate(llama(tmp_path)), estimate(large, tp=4, framework="megatron-2022")]
    others.append(sp.estimate(large, h100(4), tp=4, target="torch"))
    others.append(sp.estimate(large, h100(4), tp=4, lora=8))
    others.append(sp.estimate(large, h100(4), pp=2, micro_batch=1, schedule="zero-bubble"))
    others.append(sp.estimate(large, sp.Cluster.preset("l40s", 4), tp=4, target="megatron"))
    others.append(estimate(large, cp=4, micro_batch=1))  # 512 tokens a device
    slow = sp.Cluster.preset("h100", 4, per_node=1, network="10Gb/s")
    others.append(sp.estimate(large, slow, tp=4, target="megatron"))
    assert all(p.step_seconds_range is None and "no known range" in str(p) for p in others)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_settings_say_what_was_priced(export, tmp_path, is_on):
    plan = estimate(llama(tmp_path), dp=2, tp=2, zero=1, tp_overlap=is_on, dp_overlap=is_on)
    given = export(plan, "megatron")[0].options
    assert given.tp_comm_overlap == given.overlap_grad_reduce == given.overlap_param_gather == is_on
    assert given.fp8_format is None
    flags = "--tp-overlap --dp-overlap" if is_on else "--no-tp-overlap --no-dp-overlap"
    assert flags in " ".join(str(plan).split())
    assert sp.Plan.load(tmp_path / "plan.json").export("megatron") == plan.export("megatron")


@pytest.mark.parametrize("devices", [1, 4])
def test_a_plan_in_fp8_keeps_its_weights_in_fp8(export, tmp_path, devices):
    plan = sp.plan(llama(tmp_path), h100(devices), target="megatron", precision="fp8")
    given = export(plan, "megatron")[0].options
    assert (given.fp8_format, given.fp8_recipe, given.bf16) == ("hybrid", "tensorwise", True)
    assert given.fp8_param_gather and given.use_distributed_optimizer


def test_block_scaled_types_have_their_own_settings(export, tmp_path):
    def given(name):
        cluster = sp.Cluster.preset("gb300", 2)
        plan = sp.plan(llama(tmp_path), cluster, target="megatron", precision=name)
        return export(plan, "megatron")[0].options

    eight, four = given("mxfp8"), given("nvfp4")
    assert (eight.fp8_recipe, eight.fp8_param_gather, eight.fp4_format) == ("mxfp8", True, None)
    assert (four.fp4_format, four.fp4_param_gather, four.fp8_format) == ("e2m1", True, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--precision nvfp4", "no nvfp4 matmuls; use --precision bf16-mixed or fp8"),
        ("--precision fp8 --inference", "is for training"),
        ("--precision fp8 --target torch", "can't have --precision fp8"),
        ("--target torchtitan --no-dp-overlap", "no --no-dp-overlap, only --tp-overlap and"),
        ("--target megatron --compile", "no --compile, only --tp-overlap and --dp-overlap"),
        ("--target megatron --pp 2 --schedule zero-bubble", "--schedule 1f1b or interleaved"),
        ("--target jax --schedule 1f1b", "is one stage"),
        ("--schedule zero-bubble", "give --pp 2 or more"),
        ("--pp 2 --schedule gpipe", "dualpipe-v"),
        ("--pp 2 --schedule 1f1b --inference", "no backward pass"),
        ("--pp 2 --schedule dualpipe-v --virtual-stages 3", "needs --virtual-stages 2"),
        ("--pp 2 --schedule dualpipe-v --batch 3", "12 layers, --dp 1 and a batch of 3"),
        ("--pp 2 --schedule zero-bubble --batch 3", "a multiple of its stages"),
        ("--target torch --no-dp-overlap", "takes no --no-dp-overlap"),
        ("--target megatron --tp 2 --no-sequence-parallel --tp-overlap", "sequence parallelism"),
        ("--target megatron --zero 3 --no-dp-overlap", "always overlaps"),
        ("--target megatron --zero 0 --precision fp8", "--zero 1 or more"),
        ("--target megatron --precision fp8 --cluster a100:2", "--precision bf16-mixed"),
    ],
)
def test_what_an_engine_or_device_lacks_is_refused(command, flags, cause):
    code, _, errors = command("estimate", "gpt2", "--cluster", "h100:2", *flags.split())
    assert code == 2 and cause in " ".join(errors.split())

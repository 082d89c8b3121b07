"""Weights and optimisers' state against the libraries that hold them, and peaks against torch's."""

import sys

import pytest

import shardplan as sp
from tests.engines.transformers.tracked import Setting, predicted_bytes, tracked_bytes
from tests.models import LLAMA, h100, llama, saved

pytestmark = pytest.mark.engine

STATE = ("weights", "gradients", "optimizer")


@pytest.fixture(scope="module")
def bitsandbytes(engine):
    """With the `kernels` package, importing it would look for a kernel on the hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        return engine("bitsandbytes")


@pytest.fixture
def model(engine):
    torch, transformers = engine("torch"), engine("transformers")
    config = transformers.AutoConfig.for_model(**LLAMA)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def estimated(folder, devices=1, **asked):
    return sp.estimate(llama(folder), h100(devices), target="transformers", **asked)


@pytest.mark.parametrize("devices", [2, 8])
@pytest.mark.parametrize(
    ("zero", "offload"),
    [(2, "none"), (2, "optimizer"), (3, "none"), (3, "optimizer"), (3, "optimizer,parameters")],
)
def test_zero_as_deepspeed_estimates_it(engine, tmp_path, zero, offload, devices):
    """Its largest layer is among the plan's temporaries, and its host has no margin here."""
    plan = estimated(tmp_path, devices, zero=zero, offload=offload)
    asked = {"cpu_offload": offload != "none", "additional_buffer_factor": 1}
    if zero == 2:
        estimator = engine(
            "deepspeed.runtime.zero.stage_1_and_2"
        ).estimate_zero2_model_states_mem_needs
        device = estimator(plan.parameter_count, devices, **asked)[1]
        host = estimator(plan.parameter_count, 1, **asked)[0]  # with more, it counts their loading
    else:
        estimator = engine("deepspeed.runtime.zero.stage3").estimate_zero3_model_states_mem_needs
        asked["cpu_offload_params"] = "parameters" in offload
        host, device, _ = estimator(plan.parameter_count, 0, devices, **asked)
    assert sum(map(plan.memory_bytes_by_kind.get, STATE)) == device
    assert plan.host_memory_bytes == (0 if offload == "none" else host)


def state_bytes(model, optimizer):
    """After a step, and without the tables of 256 values that bitsandbytes' tensors all share."""
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    held = (item for state in optimizer.state.values() for item in state.items())
    return sum(x.nbytes for key, x in held if getattr(x, "ndim", 0) and "qmap" not in key)


def test_8_bit_moments_as_bitsandbytes_lays_them_out(bitsandbytes, model, tmp_path):
    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    manager.register_module_override(model.model.embed_tokens, "weight", {"optim_bits": 32})
    plan = estimated(tmp_path, optimizer="adamw_8bit")
    assert plan.memory_bytes_by_kind["optimizer"] == state_bytes(model, optimizer)


def test_adafactors_rows_and_columns(engine, model, tmp_path):
    optimizer = engine("transformers.optimization").Adafactor(model.parameters())
    predicted = estimated(tmp_path, optimizer="adafactor").memory_bytes_by_kind["optimizer"]
    assert predicted == pytest.approx(state_bytes(model, optimizer), abs=21)  # a byte a tensor


def test_nf4_as_bitsandbytes_lays_it_out(bitsandbytes, model, tmp_path):
    total = 0
    for name, weight in model.named_parameters():
        if "_proj" in name:
            rules = {"quant_type": "nf4", "compress_statistics": True}
            weight, scales = bitsandbytes.functional.quantize_4bit(weight.detach(), **rules)
            total += scales.absmax.nbytes + scales.state2.absmax.nbytes
        total += weight.nbytes
    plan = estimated(tmp_path, weights="NF4", lora=8)
    assert plan.memory_bytes_by_kind["weights"] - 4 * plan.trained_parameter_count == total


@pytest.mark.parametrize(
    "setting",
    [
        Setting(256),
        Setting(256, lora=8, recompute="full", objective="dpo"),
        Setting(256, devices=4, micro_batches=2),
        Setting(512, 2, lora=8),
        Setting(64, optimizer="adafactor"),
        Setting(1024, recompute="full"),
    ],
    ids=str,
)
@pytest.mark.sample(0, 1, 2)
def test_the_peak_of_a_real_step(engine, tmp_path, setting):
    engine("peft")
    saved(tmp_path, LLAMA | {"vocab_size": 2048}, "config.json")
    ratio = predicted_bytes(tmp_path, setting) / tracked_bytes(tmp_path, setting, fake=False)
    assert 0.95 < ratio < 1.15

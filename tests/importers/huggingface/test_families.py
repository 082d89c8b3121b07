"""Each described type against transformers' model: its parameters, its cache and its arithmetic."""

import json
import math

import numpy as np
import pytest

import shardplan as sp
from shardplan.importers.huggingface.config import described
from shardplan.importers.huggingface.types.table import MODEL_TYPES
from shardplan.operators.work import Usage
from tests.models import h100, saved
from tests.operators.examples import MIXERS, random_inputs
from tests.operators.in_numpy.references import unsplit
from tests.small_models import SMALL_TYPES, small_config

pytestmark = pytest.mark.engine

PUBLISHED = ["gpt-oss-120b", "qwen3-vl-8b", "gemma-4-26b-a4b", "nemotron-3-nano-30b"]
PUBLISHED += ["qwen3.5-35b-a3b", "llama-4-scout", "deepseek-v3.2", "deepseek-v4-flash"]
PUBLISHED += ["kimi-k2.5", "minimax-m2.5", "qwen3.6-35b-a3b-nvfp4"]
WITH_WEIGHTS = ("MatMul", "GroupedMatMul", "BlockMatMul")


def ran(config, batch, seq):
    """The model after a prompt that fills its cache, that cache's bytes, and FLOPs by module."""
    import torch
    import transformers
    from torch.utils._pytree import tree_leaves
    from torch.utils.flop_counter import FlopCounterMode

    from shardplan.importers.huggingface.pretrained import module_on_meta

    model = module_on_meta(config, "the test").requires_grad_(False)
    model.set_attn_implementation("eager")
    model.config.pad_token_id = None  # GPT-2 would look for it among the ids
    cache = transformers.StaticCache(config=model.config, max_cache_len=seq)
    grouped = {torch.ops.aten._grouped_mm: lambda x, w, *_, **__: 2 * math.prod(x) * w[-1]}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=grouped) as counter:
        ids = torch.zeros(batch, seq, dtype=torch.long, device="meta")
        model(ids, position_ids=ids, past_key_values=cache, use_cache=True)
    held = [x for layer in cache.layers for x in tree_leaves(vars(layer)) if torch.is_tensor(x)]
    cache_bytes = sum(x.nbytes for x in held if x.dim() > 1)
    if config["model_type"] == "deepseek_v4":  # its keys are its values, and the class has both
        cache_bytes -= sum(layer.values.nbytes for layer in cache.layers)
    return model, cache_bytes, counter.get_flop_counts()


def theirs_with_weights(model, counts):
    """Also return the arithmetic that Llama 4's module spends on experts that no token chose."""
    text = model.config.get_text_config()
    plain = sum(
        n for op, n in counts["Global"].items() if str(op).endswith(("_mm", ".mm", "addmm"))
    )
    blocks, dense = (
        sum(n for name, own in counts.items() for op, n in own.items() if _is_bmm(name, op, end))
        for end in ("o_a_proj", "feed_forward.experts")
    )
    chosen = dense and dense * text.num_experts_per_tok / text.num_local_experts
    return plain + blocks + chosen, dense - chosen


def _is_bmm(module, operator, ending):
    return module.endswith(ending) and str(operator) == "aten.bmm"


def flops(info):
    """Eager attention makes the masked scores too."""
    if info.type == "Attention":
        return float(np.sum(info.unfused(info.whole, backward=False).matmul.flops))
    if info.type == "CompressedAttention":
        length = info.inputs[1][1]
        return (
            4
            * math.prod(info.inputs[0])
            * (length + (length // info.ratio if info.ratio > 1 else 0))
        )
    return info.useful_flops(Usage())


def compared(path, batch, seq):
    """Check what must be equal. Return all the matmuls' FLOPs over those that torch counts."""
    config, graph = json.loads(path.read_text()), sp.load(path, batch=batch, seq=seq)
    assert described(config)
    model, cache_bytes, counts = ran(config, batch, seq)
    ours = {each.name: each.shape for each in graph.tensors.values() if each.parameter}
    assert ours == {name: tuple(each.shape) for name, each in model.named_parameters()}
    plan = sp.estimate(graph, h100(1), decode=True, context=seq, kv_cache="bfloat16")
    assert plan.memory_bytes_by_kind["kv_cache"] == cache_bytes
    with_weights, wasted = theirs_with_weights(model, counts)
    matmuls = (node.info for node in graph.nodes if node.info.type in WITH_WEIGHTS)
    assert sum(map(flops, matmuls)) == pytest.approx(with_weights, rel=1e-9)
    total = sum(flops(node.info) for node in graph.nodes)
    return total / (sum(counts["Global"].values()) - wasted)


def test_every_type_has_a_small_config():
    assert {*SMALL_TYPES, "kimi_k2"} == set(MODEL_TYPES)  # which transformers lacks


@pytest.mark.parametrize("model_type", SMALL_TYPES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sample(*range(len(SMALL_TYPES), 2 * len(SMALL_TYPES)))
def test_a_random_small_config(engine, tmp_path, model_type, seed):
    engine("transformers")
    compared(saved(tmp_path, small_config(model_type, seed)), 3, 16)


@pytest.mark.parametrize("folder", PUBLISHED)
@pytest.mark.sample(0, 3)
def test_a_published_config(engine, data, folder):
    engine("transformers")
    ratio = compared(data / "configs" / folder / "config.json", 2, 512)
    assert ratio == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("type", ["CausalConv", "GatedDeltaRule", "Mamba2"])
def test_a_reference_in_numpy_is_transformers_function(engine, type):
    torch, info = engine("torch"), next(each for each in MIXERS if each.type == type)
    qwen = engine("transformers.models.qwen3_5.modeling_qwen3_5")
    nemotron = engine("transformers.models.nemotron_h.modeling_nemotron_h")
    values = random_inputs(info, np.random.default_rng(0))
    given = list(map(torch.tensor, values))
    if type == "CausalConv":
        x, weight, bias = given
        theirs = qwen.causal_conv1d_fn(x.mT, weight[:, 0], bias, activation="silu").mT
    else:
        query, key, value = (
            x.unflatten(2, (n, -1)) for x, n in zip(given, (2, 2, 4), strict=False)
        )
    if type == "GatedDeltaRule":
        step, rate, log, bias = given[3:]
        decay = -log.exp() * torch.nn.functional.softplus(step + bias)
        heads = query.repeat_interleave(2, 2), key.repeat_interleave(2, 2), value
        theirs, _ = qwen.torch_chunk_gated_delta_rule(
            *heads, decay, rate, use_qk_l2norm_in_kernel=True
        )
    if type == "Mamba2":
        step, log, bias, skip = given[3:]
        others = {"chunk_size": 2, "D": skip, "dt_bias": bias, "dt_softplus": True}
        theirs = nemotron.mamba2_chunk_scan(value, step, -log.exp(), key, query, **others)
    np.testing.assert_allclose(theirs.flatten(2), unsplit(info, values)[0], atol=1e-4)

"""Graphs of configs against the models that transformers builds from them."""

import json

import pytest

import shardplan as sp
from shardplan.importers.huggingface.builtin import BUILT_IN
from tests.models import LLAMA, config_with, h100, saved

pytestmark = pytest.mark.engine

CONFIGS = {
    "llama": LLAMA,
    "llama, biased and tied": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 16},
    "mistral": LLAMA | {"model_type": "mistral"},
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "qwen3": LLAMA | {"model_type": "qwen3", "attention_bias": True},
    "gpt2": {"model_type": "gpt2", "n_layer": 2, "n_inner": 1000},
    "gpt2, with Llama's keys": config_with(model_type="gpt2", max_position_embeddings=77),
    "gpt2, untied": {"model_type": "gpt2", "n_layer": 1, "tie_word_embeddings": False},
    "mixtral": LLAMA | {"model_type": "mixtral", "num_experts": 4},
    "qwen3_moe, partly dense": LLAMA
    | {"model_type": "qwen3_moe", "num_hidden_layers": 4, "num_local_experts": 16}
    | {"decoder_sparse_step": 2, "mlp_only_layers": [1], "attention_bias": True},
    "deepseek_v3, with plain queries": LLAMA
    | {"model_type": "deepseek_v3", "q_lora_rank": None, "first_k_dense_replace": 1}
    | {"n_shared_experts": 2, "attention_bias": True, "v_head_dim": 96},
}


@pytest.fixture
def build(engine):
    torch, transformers = engine("torch"), engine("transformers")

    def on_the_meta_device(path):
        config = transformers.AutoConfig.for_model(**json.loads(path.read_text()))
        with torch.device("meta"):
            maker = transformers.AutoModelForCausalLM
            if hasattr(config, "vision_config"):
                maker = transformers.AutoModelForImageTextToText
            return maker.from_config(config, attn_implementation="eager")

    return on_the_meta_device


@pytest.mark.parametrize("name", [*CONFIGS, *BUILT_IN])
def test_parameters_and_products_have_the_names_of_its_modules(build, tmp_path, name):
    path = saved(tmp_path, CONFIGS.get(name) or BUILT_IN[name])
    graph, model = sp.load(path), build(path)
    ours = {each.name: each.shape for each in graph.tensors.values() if each.parameter}
    assert ours == {name: tuple(each.shape) for name, each in model.named_parameters()}
    with_weights = (n for n in graph.nodes if any(x.endswith(".weight") for x in n.inputs))
    named = {n.name for n in with_weights if n.info.type != "Mul"} | {
        n.name for n in graph.nodes if n.info.type == "Attention"
    }
    assert named <= dict(model.named_modules()).keys()


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
def test_the_arithmetic_of_linear_layers_is_what_torch_counts(build, engine, tmp_path, name):
    torch, counting = engine("torch"), engine("torch.utils.flop_counter")
    path = saved(tmp_path, CONFIGS[name])
    model, graph = build(path), sp.load(path, batch=2, seq=64)
    model.to_empty(device="cpu")
    with counting.FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, 64, dtype=torch.long), use_cache=False).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    linear = sum(counts.get(each, 0) for each in (torch.ops.aten.mm, torch.ops.aten.addmm))
    attention = [n.info.inputs[0] for n in graph.nodes if n.info.type == "Attention"]
    causal = sum(3 * 2 * batch * seq * seq * width for batch, seq, width in attention)
    plan = sp.plan(graph, h100(1))
    assert plan.utilization * plan.step_seconds * 989e12 == pytest.approx(linear + causal)

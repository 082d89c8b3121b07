"""transformers' mixtures of experts, traced, against the graphs that their configs give."""

from collections import Counter

import pytest

import shardplan as sp
from shardplan.importers.huggingface.builtin import BUILT_IN
from tests.importers.real_models import build
from tests.models import h100, saved

pytestmark = pytest.mark.engine

DEEPSEEK = BUILT_IN["deepseek-v3"] | {"first_k_dense_replace": 1}
CONFIGS = {
    "mixtral": BUILT_IN["mixtral-8x7b"],
    "qwen3_moe": BUILT_IN["qwen3-30b-a3b"],
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3, plain": DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False},
}
SHAPES = {"input_ids": (16, 1024), "labels": (16, 1024)}


@pytest.fixture
def model(engine):
    torch, transformers = engine("torch"), engine("transformers")
    return lambda config: build(torch, transformers, ("AutoModelForCausalLM", config, SHAPES))


def operators(graph):
    """Only a trace has the tables that a rotation reads."""
    return Counter(
        (
            node.name.rpartition(".")[0],
            node.info.type,
            tuple(graph.tensors[x].shape for x in node.inputs if not graph.tensors[x].constant),
            node.info.outputs,
        )
        for node in graph.nodes
    )


def attributes(graph):
    own = ("Router", "Dispatch", "GroupedMatMul", "Combine", "PartialRotary", "ExpandKV")
    return [node.info.attributes for node in graph.nodes if node.info.type in own]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.sample(1, 2)
def test_a_trace_has_its_configs_operators(model, tmp_path, name):
    """It also shifts the labels, and DeepSeek widens its router's input."""
    module, inputs = model(CONFIGS[name])
    traced = sp.from_torch(module, inputs)
    built = sp.load(saved(tmp_path, CONFIGS[name] | {"num_hidden_layers": 2}), batch=16, seq=1024)
    assert not operators(built) - operators(traced)
    extra = [type for _, type, *_ in (operators(traced) - operators(built)).elements()]
    assert extra == ["Cast"] * name.startswith("deepseek") + ["Pad", "Slice"]
    assert attributes(traced) == attributes(built)
    ours, theirs = (sp.plan(graph, h100(32), mesh="4x8") for graph in (traced, built))
    assert ours.fallbacks == []
    count = sum(each.numel() for each in module.parameters())
    assert ours.parameter_count == ours.trained_parameter_count == count
    assert ours.step_seconds == pytest.approx(theirs.step_seconds, rel=0.01)
    assert ours.peak_memory_bytes == pytest.approx(theirs.peak_memory_bytes, rel=0.01)


def test_a_saved_program_has_the_same_mixture(engine, model, tmp_path):
    torch, (module, inputs) = engine("torch"), model(CONFIGS["mixtral"])
    torch.export.save(torch.export.export(module, (), inputs), tmp_path / "model.pt2")
    assert sp.load(tmp_path / "model.pt2").nodes == sp.from_torch(module, inputs).nodes


def test_a_loop_over_the_chosen_experts_is_refused(model):
    module, inputs = model(CONFIGS["mixtral"])
    module.set_experts_implementation("eager")
    with pytest.raises(sp.ShardplanError, match="depends on data"):
        sp.from_torch(module, inputs)

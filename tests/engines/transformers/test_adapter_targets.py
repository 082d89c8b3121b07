"""Adapters on mixtures of experts are counted as PEFT counts them, when read and when written."""

import json
import math
import runpy
from pathlib import Path

import pytest
import yaml

import shardplan as sp
from shardplan.engines.transformers.settings.choosing import Choice
from shardplan.engines.transformers.settings.reading import read_settings
from shardplan.graph.rewrites.adapters import with_adapters
from tests.small_models import small_config

pytestmark = pytest.mark.usefixtures("without_advice")

CLUSTER = sp.Cluster.preset("h100", 1)
AXOLOTL = {"base_model": "x/y", "sequence_len": 64, "adapter": "lora", "lora_r": 2}
HALVES = (".lora_A.weight", ".lora_B.weight")
TYPES = """
    qwen3_moe deepseek_v3 qwen3_5_moe_text gpt_oss mixtral llama4_text gemma4_text glm4_moe
    minimax_m2 olmoe qwen3_next
""".split()


@pytest.fixture(params=TYPES)
def config(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(content := small_config(request.param)))
    return content


@pytest.fixture
def graph(config):
    return sp.load("config.json", batch=1, seq=64)


@pytest.fixture
def trained(engine, config):
    """Gives the number of parameters that PEFT trains, under axolotl's file or a `LoraConfig`."""
    torch, transformers, peft = map(engine, ("torch", "transformers", "peft"))

    def count(lora):
        with torch.device("meta"):
            own = transformers.AutoConfig.for_model(**config)
            model = transformers.AutoModelForCausalLM.from_config(own)
        if isinstance(lora, dict):  # as axolotl's `loaders/adapter.py` has it
            modules = lora.get("lora_target_modules", [])
            if lora.get("lora_target_linear"):
                linear = (n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear))
                modules = [*{name.rpartition(".")[2] for name in linear} - {"lm_head"}]
            lora = peft.LoraConfig(
                r=lora["lora_r"],
                target_modules=modules,
                target_parameters=lora.get("lora_target_parameters"),
                rank_pattern=dict(lora.get("lora_rank_pattern", {})),
            )
        return peft.get_peft_model(model, lora).get_nb_trainable_parameters()[0]

    return count


@pytest.mark.engine
@pytest.mark.sample(0, 1)
def test_reading_counts_what_axolotl_adapts(graph, trained):
    for keys in (
        {"lora_target_linear": True},
        {"lora_target_modules": "all-linear"},
        {"lora_target_modules": r".*\.(o|down)_proj"},
    ):
        Path("own.yml").write_text(yaml.safe_dump(content := AXOLOTL | keys))
        adapters = Choice(read_settings("own.yml"), {}, graph, CLUSTER).options["lora"]
        tensors = with_adapters(graph, adapters).tensors
        sizes = (math.prod(tensors[name].shape) for name in tensors if name.endswith(HALVES))
        assert sum(sizes) == trained(content)


@pytest.mark.engine
@pytest.mark.sample(0)
@pytest.mark.parametrize("lora", ["2", "2:o_proj,*.experts.*", "2:*.0.*"])
def test_an_export_adapts_what_was_planned(graph, trained, lora):
    plan = sp.estimate(graph, CLUSTER, target="transformers", lora=lora)
    content = yaml.safe_load(plan.export("axolotl"))
    Path("arguments.py").write_text(plan.export("transformers"))
    for each in (content, runpy.run_path("arguments.py")["LORA_CONFIG"]):
        assert trained(each) == plan.trained_parameter_count
    Path("own.yml").write_text(yaml.safe_dump(content))
    again = sp.estimate(graph, CLUSTER, settings="own.yml")
    assert again.settings["unmodelled"] == []
    assert again.step_seconds == plan.step_seconds
    assert again.peak_memory_bytes == plan.peak_memory_bytes


@pytest.mark.sample(0)
def test_a_rank_that_is_not_priced_is_named(graph):
    fused = AXOLOTL | {"lora_target_parameters": ["experts.gate_up_proj"]}
    for ranks, key in (({}, "lora_target_parameters"), ({"gate_up_proj": 8}, "lora_rank_pattern")):
        Path("own.yml").write_text(yaml.safe_dump(fused | {"lora_rank_pattern": ranks}))
        (named,) = Choice(read_settings("own.yml"), {}, graph, CLUSTER).unmodelled
        assert named.startswith(key)


@pytest.mark.engine
@pytest.mark.parametrize("config", ["nemotron_h"], indirect=True)
def test_mambas_output_has_no_adapter_since_peft_refuses_one(graph, trained):
    plan = sp.estimate(graph, CLUSTER, target="transformers", lora=2)
    Path("arguments.py").write_text(plan.export("transformers"))
    content = yaml.safe_load(plan.export("axolotl"))
    for each in (content, runpy.run_path("arguments.py")["LORA_CONFIG"]):
        assert trained(each) == plan.trained_parameter_count
    with pytest.raises(sp.ShardplanError, match="PEFT takes no adapter on Mamba's output"):
        sp.estimate(graph, CLUSTER, target="transformers", lora="2:out_proj").export("axolotl")

"""Hugging Face ids, with a stand-in for the Hub."""

import json
import sys
import warnings
from types import SimpleNamespace

import pytest

import shardplan as sp
from tests.models import LLAMA, h100, saved


class NotFoundError(OSError):
    response = SimpleNamespace(status_code=404)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """`files` holds the content of each (id, name), or an error. `asked` lists the requests."""

    def download(*request):
        stand_in.asked.append(request)
        content = stand_in.files.get(request, NotFoundError("404 Client Error"))
        if isinstance(content, Exception):
            raise content
        return saved(tmp_path, content, request[1])

    stand_in = SimpleNamespace(hf_hub_download=download, files={}, asked=[])
    monkeypatch.setitem(sys.modules, "huggingface_hub", stand_in)
    return stand_in


def served_bytes(model):
    return sp.estimate(sp.load(model), h100(1), inference=True).memory_bytes_by_kind["weights"]


@pytest.mark.filterwarnings("error")
def test_an_id_fetches_its_config_and_its_quantisation_and_nothing_else(hub, tmp_path):
    hub.files["owner/model-1.5", "config.json"] = LLAMA
    wide = served_bytes("owner/model-1.5")
    assert [name for _, name in hub.asked] == ["config.json", "hf_quant_config.json"]
    hub.files["owner/model-1.5", "hf_quant_config.json"] = {"quantization": {"quant_algo": "FP8"}}
    assert served_bytes("owner/model-1.5") == served_bytes(tmp_path) < 0.6 * wide


@pytest.mark.engine
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("GatedRepoError", "is gated; accept its terms at https://huggingface.co/owner/model and"),
        ("RepositoryNotFoundError", "has no such model; check the id"),
        ("RemoteEntryNotFoundError", "has no config.json; for adapters"),
        ("LocalEntryNotFoundError", "check the network"),
    ],
)
def test_a_model_that_is_not_fetched_says_why(engine, monkeypatch, kind, message):
    real = engine("huggingface_hub")
    error = getattr(engine("huggingface_hub.errors"), kind)

    def download(*_):
        raise error.__new__(error)

    monkeypatch.setattr(real, "hf_hub_download", download)
    with pytest.raises(sp.ShardplanError, match=message):
        sp.load("owner/model")


def test_a_hub_that_cant_tell_of_a_quantisation_gets_a_warning(hub, tmp_path):
    hub.files["owner/model", "config.json"] = LLAMA
    hub.files["owner/model", "hf_quant_config.json"] = OSError("timed out")
    with pytest.warns(UserWarning, match=r"didn't say.*give the model's folder"):
        graph = sp.load("owner/model")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sp.load(tmp_path).nodes == graph.nodes


@pytest.mark.parametrize(
    ("model_id", "folder"),
    [
        ("meta-llama/Llama-3.1-8B", "llama-3.1-8b"),
        ("meta-llama/meta-llama-3.1-70b-instruct", "llama-3.1-70b"),
        ("Qwen/Qwen3-8B", "qwen3-8b"),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", "mixtral-8x7b"),
        ("HuggingFaceTB/SmolLM2-135M", "smollm2-135m"),
        ("openai-community/gpt2", "gpt2"),
        ("openai/gpt-oss-120b", "gpt-oss-120b"),
        ("deepseek-ai/DeepSeek-V3.2", "deepseek-v3.2"),
        ("deepseek-ai/DeepSeek-V4-Flash", "deepseek-v4-flash"),
        ("moonshotai/Kimi-K2.5", "kimi-k2.5"),
        ("MiniMaxAI/MiniMax-M2.5", "minimax-m2.5"),
        ("Qwen/Qwen3.5-35B-A3B", "qwen3.5-35b-a3b"),
        ("Qwen/Qwen3-VL-8B-Instruct", "qwen3-vl-8b"),
        ("google/gemma-4-26B-A4B-it", "gemma-4-26b-a4b"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron-3-nano-30b"),
    ],
)
def test_a_built_in_models_id_is_its_published_config_with_no_network(hub, data, model_id, folder):
    ours, published = sp.load(model_id), sp.load(data / "configs" / folder)
    assert (ours.tensors, ours.nodes) == (published.tensors, published.nodes) and not hub.asked
    config = json.loads((data / "configs" / folder / "config.json").read_text())
    config, own = (each.get("text_config", each) for each in (config, ours._config))
    longest = config.get("max_position_embeddings") or config["n_positions"]
    assert own["max_position_embeddings"] == longest


@pytest.mark.parametrize(
    "model_id",
    [
        "nvidia/Llama-3.1-8B",
        "meta-llama/Llama-3.1-405B-FP8",
        "Qwen/Qwen3-8B-AWQ",
        "mistralai/Mistral-7B-v0.3",
        "deepseek-ai/DeepSeek-V3.1",
    ],
)
def test_an_id_that_only_resembles_one_is_fetched(hub, model_id):
    hub.files[model_id, "config.json"] = LLAMA
    assert sp.load(model_id).tensors["lm_head.weight"].shape == (512, 256)


def test_llama_3_0_has_its_shorter_context(hub):
    with pytest.warns(UserWarning, match="own 8,192"):
        sp.estimate(sp.load("meta-llama/Meta-Llama-3-8B", seq=16384), h100(1), inference=True)

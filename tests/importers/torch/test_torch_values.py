"""What an imported module computes, run in numpy, against the module itself."""

from functools import cache

import numpy as np
import pytest

from shardplan.importers.torch.exported import trace
from tests.importers.torch.torch_expressions import EXPRESSIONS, line
from tests.models import LLAMA
from tests.operators.in_numpy.references import unsplit

pytestmark = pytest.mark.engine


def compute(outputs, known):
    @cache
    def results(call):
        inputs = list(map(find, call.inputs))
        if call.info.type == "Attention" and inputs[-1].dtype == bool:
            inputs[-1] = np.where(inputs[-1], 0, -np.inf)
        if offset := call.exact.get("weight_offset"):  # Gemma stores a norm's weight less one
            inputs[1] = inputs[1] + offset
        return unsplit(call.info, inputs)

    def find(value):
        if value.call:
            found = results(value.call)[value.index]
        else:
            found = known[value.name] if value.elements is None else value.elements
        return np.broadcast_to(found, value.shape).astype(value.dtype)

    return list(map(find, outputs))


def check(module, inputs, tolerance):
    outputs = trace(module, (), inputs, None, {}).outputs
    tensors = inputs | dict(module.named_parameters()) | dict(module.named_buffers())
    ours = compute(outputs, {name: each.detach().numpy() for name, each in tensors.items()})
    theirs = module(**inputs)
    theirs = theirs.logits if hasattr(theirs, "logits") else theirs
    np.testing.assert_allclose(ours[0], theirs.detach().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().splitlines())
def test_an_expression(engine, expression):
    check(*line(engine("torch"), expression), 1e-4)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        LLAMA | {"model_type": "qwen3", "head_dim": 16},
        LLAMA | {"model_type": "mistral", "sliding_window": 5},
        LLAMA | {"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 7},
        {"model_type": "gpt2", "n_layer": 1, "n_embd": 48, "vocab_size": 512},
        {"model_type": "gpt_neox"}
        | {k: v for k, v in LLAMA.items() if k.endswith(("size", "layers"))},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_language_model(engine, config):
    torch, transformers = engine("torch"), engine("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config, use_cache=False, initializer_range=0.1)
    module = transformers.AutoModelForCausalLM.from_config(config).eval()
    check(module, {"input_ids": torch.randint(1, 512, (2, 12))}, 5e-3)

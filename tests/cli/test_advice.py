"""A refusal's advice works: each request here is refused, then run as its message says."""

import re

import pytest

from tests.models import LLAMA, MLP, saved

MODELS = {
    "llama": LLAMA,
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 4},
    "gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 512},
    "mlp": MLP,
}
RECIPE_FLAGS = ("--dp", "--tp", "--cp", "--ep", "--pp", "--virtual-stages", "--micro-batch")


def options(text):
    """Each flag with its value, or with None."""
    return {flag: value or None for flag, value in re.findall(r"(--[a-z-]+)(?: (\w[\w:]*))?", text)}


def without(given, *flags):
    return {flag: value for flag, value in given.items() if flag not in flags}


def advised(verb, given, message):
    """Every request that a message suggests."""
    for flags in message.partition("the nearest that work: ")[2].split(";"):
        if flags:
            yield verb, given | options(flags)
    for flags in re.findall(r"(?:add|use|with) (--[a-z-]+(?: \d+| auto)?)", message):
        yield verb, given | options(flags)
    for flag in re.findall(r"(?:leave out|, or) (--[a-z-]+)", message):
        yield verb, without(given, flag)
    for least in re.findall(r"would do is ([\d.]+) (\w+)", message):
        yield verb, given | {"--memory": "".join(least)}
    for meshes in re.findall(r"such as ([\dx, or]+)", message):
        yield from ((verb, given | {"--mesh": mesh}) for mesh in re.findall(r"\d[\dx]*", meshes))
    for devices in re.findall(r"plan for (\d+)", message):
        yield verb, given | {"--cluster": f"h100:{devices}"}
    for length in re.findall(r"a sequence of (\d+) would do", message):
        yield verb, given | {"--seq": length}
    if "the recipe's flags" in message:
        yield "plan", without(given, *RECIPE_FLAGS, "--zero")


@pytest.mark.parametrize(
    "request_",
    [
        "estimate llama --cluster h100:4 --batch 8 --seq 64 --tp 3",
        "estimate llama --cluster h100:4 --batch 1 --seq 64",
        "estimate llama --cluster h100:4 --batch 4 --seq 63 --tp 2",
        "estimate llama --cluster h100:4 --batch 8 --seq 64 --pp 2 --micro-batch 3",
        "estimate llama --cluster h100:3 --batch 1 --decode --context 64",
        "estimate mixtral --cluster h100:2 --batch 4 --seq 64 --tp 3 --target torch",
        "estimate mixtral --cluster h100:2 --batch 4 --seq 30 --cp 2",
        "estimate gpt2 --cluster h100:2 --batch 4 --seq 64 --tp 2 --target jax",
        "estimate mlp --cluster h100:6",
        "plan llama --cluster h100:4 --batch 4 --seq 64 --virtual-stages 3",
        "plan llama --cluster h100:4 --batch 4 --seq 64 --mesh 2",
        "plan llama --cluster h100:4 --batch 4 --seq 64 --mesh 2 --pp 4",
        "plan llama --cluster h100:4 --batch 4 --seq 64 --mesh 2 --target torch",
        "plan llama --cluster h100:2 --batch 4 --seq 64 --pp 2 --target jax",
        "plan llama --cluster h100:2 --batch 4 --seq 64 --memory 2MiB",
        "plan llama --cluster h100:2 --batch 4 --seq 64 --inference --recompute full",
        "plan llama --cluster h100:2 --batch 4 --seq 64 --micro-batch 1 --target mindspore",
        "plan mixtral --cluster h100:4 --batch 8 --seq 63 --cp 1 --inference --target mindspore",
        "plan mlp --cluster h100:4 --mesh 2",
        "plan mlp --cluster h100:4 --memory 2MiB",
        "plan mlp --cluster h100:6 --target mindspore",
    ],
)
@pytest.mark.sample(*range(0, 21, 2))
def test_following_a_refusals_advice_gives_a_plan(command, tmp_path, request_):
    verb, model, flags = request_.split(maxsplit=2)
    path = saved(tmp_path, MODELS[model])

    def run(verb, given):
        return command(verb, path, *(word for pair in given.items() for word in pair if word))

    status, _, message = run(verb, options(flags))
    requests = list(advised(verb, options(flags), message))
    assert status in (2, 3) and requests, message
    for each in requests:
        status, _, errors = run(*each)
        assert status == 0, (message, each, errors)

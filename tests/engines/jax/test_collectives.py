"""XLA's partitioned program issues the collectives that the plan lists."""

from collections import Counter

import pytest

from shardplan.result.execution_plan import ExecutionPlan

pytestmark = pytest.mark.engine

LLAMA_8B = {"width": 4096, "heads": 32, "kv_heads": 8, "hidden": 14336, "vocabulary": 128256}
LLAMA_8B |= {"batch": 64, "length": 2048, "dtype": "bfloat16"}
ONE_LAYER = {"layers": 1, "scanned": False}
GPT2 = {"width": 2048, "heads": 32, "vocabulary": 50257, "batch": 64, "length": 1024}
WITH_STATISTICS = ("CrossEntropy", "Softmax", "LogSoftmax", "RMSNorm")

# Each function of forms.py, and whether its operators all have variables of their own.
FORMS = {
    **dict.fromkeys(("lookups", "lookups out of range", "gather by element", "writes"), True),
    **dict.fromkeys(("windows", "parts", "pools", "convolution", "grouped convolution"), True),
    **dict.fromkeys(("einsum", "custom jvp", "constraints", "no rule"), True),
    **dict.fromkeys(("grouped attention", "loops and branches"), True),
    **dict.fromkeys(("extremes with ties", "ranks"), False),
    **dict.fromkeys(("scan over time", "mapped indexing", "custom vjp", "masked loss"), False),
    **dict.fromkeys(("custom vjp with a loop", "one tensor twice", "stopped gradient"), False),
    **dict.fromkeys(("other types", "linear algebra", "constants and sources"), False),
    **dict.fromkeys(("frozen weights in a closure", "choice by platform"), False),
    "places that data chooses": False,
    "masked attention": False,
}


def listed(plan, wanted=lambda each: True):
    found = Counter()
    for each in filter(wanted, plan.collectives):
        found[each["kind"], tuple(each["axes"]), each["bytes"]] += each["count"]
    return found


def total(collectives, *kinds):
    own = collectives.items()
    return sum(size * count for (kind, _, size), count in own if kind in kinds or not kinds)


def statistics_repeated(plan):
    """The forward bytes of the operators whose operand travels again in the backward pass."""
    execution = ExecutionPlan(plan)

    def is_repeated(each):
        own = execution.operators.get(each["tensor"])
        if not (own and own.node.info.type in WITH_STATISTICS and each["phase"] == "forward"):
            return False
        again = (
            *execution.tensors[own.reads[0].tensor].to_shared.again,
            *own.reads[0].redistributions.again,
        )
        return any(move.ns for move in again)

    return total(listed(plan, is_repeated), "all_reduce")


def assert_as_listed(issued, plan, repeated=0):
    """One for one, in kind, axes and bytes, but for the differences in docs/guides/jax.md."""

    def may_be_statistics(each):
        maker = plan.operators.get(each["tensor"], {}).get("type")
        return each["kind"] == "all_reduce" and maker in WITH_STATISTICS

    extra, missing = issued - listed(plan), listed(plan) - issued
    statistics = missing & listed(plan, may_be_statistics)
    scalars = 4 * len(statistics) * plan.micro_batches
    assert total(extra, "all_reduce") <= total(statistics) + scalars + repeated, (extra, missing)
    missing -= statistics
    unequal = Counter({key: count for key, count in missing.items() if key[0] == "all_to_all"})
    merged = Counter({key: count for key, count in missing.items() if issued[key]})
    assert total(unequal - merged) <= total(extra, "permute") <= total(unequal), (extra, missing)
    assert not missing - unequal - merged, (extra, missing)
    assert total(extra) == total(extra, "all_reduce", "permute"), (extra, missing)


@pytest.mark.parametrize(
    ("model", "sizes", "how", "asked"),
    [
        ("llama", LLAMA_8B, "solved", {"mesh": (8, 8)}),
        ("llama", LLAMA_8B, "tight", {"mesh": (8, 8)}),
        ("llama", LLAMA_8B | ONE_LAYER, "solved", {"mesh": 64, "zero": 3}),
        ("llama", LLAMA_8B | ONE_LAYER | {"batch": 8}, "solved", {"mesh": (2, 4, 8)}),
        ("llama", LLAMA_8B | ONE_LAYER, "tight", {"mesh": (16, 4), "precision": "bf16-autocast"}),
        ("llama", LLAMA_8B | ONE_LAYER, 0, {"mesh": (8, 8)}),
        ("llama", LLAMA_8B | ONE_LAYER, 1, {"mesh": (4, 16)}),
        ("gpt2", GPT2 | {"batch": 8}, "solved", {"mesh": (8, 8), "precision": "bf16-mixed"}),
    ],
)
@pytest.mark.sample(0, 7)
def test_a_training_step_on_64_devices(on_64_devices, model, sizes, how, asked):
    issued, plan = on_64_devices("compiled.in_a_training_step", model, sizes, how, **asked)
    assert_as_listed(issued, plan)
    assert total(issued) == pytest.approx(total(listed(plan)), rel=0.05)
    assert total(issued) > 2**27


def test_each_micro_batch_issues_an_equal_part_of_the_list(on_8_devices):
    sizes, asked = LLAMA_8B | ONE_LAYER, {"dp": 8, "micro_batch": 2, "zero": 1}
    issued, plan = on_8_devices("compiled.in_a_training_step", "llama", sizes, "solved", **asked)
    assert plan.micro_batches == 4
    assert_as_listed(Counter({key: 4 * count for key, count in issued.items()}), plan)


@pytest.mark.parametrize(("seed", "name"), [*enumerate(FORMS)], ids=FORMS)
@pytest.mark.sample(*range(0, 30, 2))
def test_a_form_computes_what_one_device_does_and_sends_what_is_listed(on_8_devices, seed, name):
    issued, plan = on_8_devices("forms.matches_one_device", name, seed, [(2, 4), (4, 2)][seed % 2])
    assert plan.collectives
    if FORMS[name]:
        assert_as_listed(issued, plan)

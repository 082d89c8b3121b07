"""The cases recorded from MindSpore's tests and wheel. Their `about` key explains the fields."""

import json
from contextlib import contextmanager

from shardplan.operators.registry import operator_types


def cases(data, section, wanted=lambda case: True):
    """A section's cases, less those with an operator that has no rule. Never an empty list."""

    def has_rules(case):
        names = [each["op"] for each in case.get("nodes", [case]) if "op" in each]
        return all(name.lower() in operator_types() for name in names)

    recorded = json.loads((data / "mindspore-cases.json").read_text(encoding="utf-8"))[section]
    found = [case for case in recorded if has_rules(case) and wanted(case)]
    assert found
    return found


@contextmanager
def showing(case):
    """Put the case in the report of a failure."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"in the case {case}")
        raise


def transposes(case):
    return {name: case[name] for name in ("transpose_a", "transpose_b")}


def needs_resharding(case):
    """Whether a MatMul case moves an operand, which takes a plan and not a strategy alone."""
    return "out_strategy" in case or "all-gathered" in case["expect"].get("note", "")

"""The contest's rules, in plain Python integers. It shares no code with the solver."""

import gzip
import json
from collections import Counter

FORBIDDEN = 10**18


def read(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return json.load(file)["problem"]


def cost_of(problem, choices):
    """None if the choices overflow or take a forbidden entry."""
    nodes, edges = problem["nodes"], problem["edges"]
    assert all(0 <= k < len(own) for own, k in zip(nodes["costs"], choices, strict=True))
    costs = [own[k] for own, k in zip(nodes["costs"], choices, strict=True)]
    for (first, second), own in zip(edges["nodes"], edges["costs"], strict=True):
        costs.append(own[choices[first] * len(nodes["costs"][second]) + choices[second]])
    changes, held, limit = Counter(), 0, problem.get("usage_limit")
    for (start, end), own, k in zip(nodes["intervals"], nodes["usages"], choices, strict=True):
        changes[start] += own[k]
        changes[end] -= own[k]
    for moment in sorted(changes):
        held += changes[moment]
        if limit is not None and held > limit:
            return None
    return sum(costs) if max(costs, default=0) < FORBIDDEN else None

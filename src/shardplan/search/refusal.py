"""Why some recipe flags have no candidate, and the nearest flags that do."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardplan.errors import ShardplanError
from shardplan.request.constraints import Constraints
from shardplan.request.recipe import Recipe, spelled
from shardplan.search.candidates import Space

# An error lists this many recipes, and tries this many to find them.
_NEAREST, _MAX_TRIED = 3, 40
_NEEDS = dict.fromkeys(("interleaved", "zero-bubble"), "micro-batches in a multiple of its stages")
_NEEDS["dualpipe-v"] = "two layers and two micro-batches for each stage"


def refusal(
    space: Space, asked: Constraints, works: Callable[[Constraints], object]
) -> ShardplanError:
    """It suggests only flags that `works` accepts."""
    working = (flags for flags in _nearest(space, asked) if works(replace(asked, **flags)))
    suggestions = [
        " ".join(
            f"{spelled(flag)} {n}" for flag, n in flags.items() if max(n, asked.fixed[flag]) > 1
        )
        for flags in itertools.islice(working, _NEAREST)
    ]
    remedy = "no recipe fits these devices, so run plan without the recipe's flags"
    if suggestions:
        remedy = f"the nearest that work: {'; '.join(suggestions)}"
    return ShardplanError(f"{_why_not(space, asked)}; {remedy}")


def _nearest(space: Space, asked: Constraints) -> list[dict[str, Any]]:
    """Other values for the fixed flags, nearest first. Any that split the sequence come first."""
    fixed, distances = asked.fixed, {}
    has_stages = space.request.engine.schedules
    looser = Constraints(pp="auto" if has_stages else 1, micro_batch=asked.micro_batch and "auto")
    looser = replace(looser, expert_tp=asked.expert_tp and "auto")
    for candidate in space.recipes(looser):
        for schedule in space.schedules(looser, candidate.stages, candidate.micro_batches):
            every = candidate.degrees() | {"micro_batch": space.micro_batch(candidate) or 1}
            every |= {"pp": schedule.stages, "virtual_stages": schedule.virtual_stages}
            every["expert_tp"] = 1 if candidate.has_whole_experts else every["tp"]
            flags = {flag: every[flag] for flag in fixed}
            distances[tuple(flags.items())] = (
                bool(space.sizes.sequence_fault(flags.get("tp", 1) * flags.get("cp", 1))),
                sum(abs(math.log(n / fixed[f])) + (n != fixed[f]) for f, n in flags.items()),
            )
    return list(map(dict, sorted(distances, key=distances.__getitem__)[:_MAX_TRIED]))


def _why_no_schedule(space: Space, asked: Constraints, dp: int) -> str:
    flag, sizes = f"--schedule {asked.schedule}", space.sizes
    if space.devices == (space.mesh.devices if space.mesh else 1):
        return f"{flag} needs two stages or more, and one takes all of the {space.devices} devices"
    has = f"{sizes.layers} layers, --dp {dp} and a batch of {sizes.batch}"
    return f"{flag} needs {_NEEDS[str(asked.schedule)]}, and this step has {has}"


def _expert_tp_fault(space: Space, recipe: Recipe, knows_tp: bool) -> str | None:
    flag, dp, tp, ep = f"--expert-tp {recipe.expert_tp}", recipe.dp, recipe.tp, recipe.ep
    if recipe.expert_tp is None:
        return None
    if not space.sizes.experts:
        return f"{flag} is for experts, and the model has none"
    if recipe.expert_tp not in (1, tp):
        if knows_tp:
            return f"{flag} is neither 1 nor --tp {tp}"
        return f"{flag} needs --tp {recipe.expert_tp}, which these flags and devices don't allow"
    if recipe.expert_tp == 1 < tp and not space.sizes.folded_over(dp, tp, recipe.cp, ep):
        return f"{flag} needs an --ep that equals --tp {tp}, or is a multiple of --tp x --cp"
    if recipe.expert_tp != 1 and dp % ep:
        return f"{flag} needs the devices of --tp, which --ep {ep} takes beyond --dp {dp}"
    return None


def _why_not(space: Space, asked: Constraints) -> str:
    """The first rule that the flags break, from the simplest on."""
    fixed, devices, sizes, request = asked.fixed, space.devices, space.sizes, space.request
    factors = {flag: fixed[flag] for flag in ("dp", "tp", "cp", "pp") if flag in fixed}
    product = math.prod(factors.values())
    if devices % product or (len(factors) == 4 and product != devices):
        named = [f"--{flag} {count}" for flag, count in factors.items() if count > 1]
        wrong = "not" if len(factors) == 4 else "which doesn't divide"
        return f"{' x '.join(named) or '--dp 1'} makes {product}, {wrong} the {devices} devices"
    knows_dp = "dp" in fixed or len(factors) == 3  # or else it is searched
    recipe = replace(Recipe(dp=devices // product if knows_dp else fixed.get("ep", 1)), **fixed)  # type: ignore[arg-type]
    if faults := sizes.faults(recipe.dp, recipe.tp, recipe.cp, recipe.ep):
        return " and ".join(faults)
    if fault := _expert_tp_fault(space, recipe, "tp" in fixed):
        return fault
    if size := recipe.micro_batch:
        if sizes.batch is None:
            return "micro-batches need an input with a batch of one size"
        if sizes.batch % (recipe.dp * size):
            replicas = f"--dp {recipe.dp} x " if knows_dp else ""
            return f"{replicas}--micro-batch {size} doesn't divide the batch of {sizes.batch}"
        if recipe.dp * size < (least := request.engine.least_micro_batch):
            return (
                f"{request.engine.title} needs a micro-batch of {least} or more over all replicas"
            )
    if (chunks := recipe.pp * recipe.virtual_stages) > 1 and not sizes.has_chunks(chunks):
        why = ", since others share keys or inputs" if sizes.has_joined_layers else ""
        return (
            f"the model has {sizes.layers} layers to cut between{why}, too few for {chunks} stages"
        )
    if not space.recipes(asked):
        if asked.schedule in _NEEDS:
            return _why_no_schedule(space, asked, recipe.dp)
        if recipe.virtual_stages > 1:
            return "--virtual-stages needs --pp, and a number of micro-batches that --pp divides"
        where = f"mesh {request.mesh}" if request.mesh else f"{devices} devices"
        return f"no recipe with these flags fits the model's sizes on {where}"
    if (
        recipe.tp > 1
        and sizes.sequence > 1
        and (why := sizes.sequence_fault(recipe.tp * recipe.cp))
    ):
        flags = f"--tp {recipe.tp} x --cp {recipe.cp}" if recipe.cp > 1 else f"--tp {recipe.tp}"
        return f"under sequence parallelism, {flags} {why}; add --no-sequence-parallel"
    target = f" under target {request.target.name}" if request.target else ""
    return f"an operator or a parameter can't be split as {recipe} asks{target}"

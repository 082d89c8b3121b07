"""A plan on one screen: the answer, what was asked, the baselines, then the layout."""

import itertools
from collections.abc import Iterator

from shardplan.render.html import stacked
from shardplan.render.tables import Page, Table
from shardplan.render.text import counted, listed
from shardplan.report.advice import advice
from shardplan.report.asked import asked, is_chosen_with_prompts
from shardplan.report.plan_tables import baselines, matmuls
from shardplan.report.running import how_to_run
from shardplan.report.words import in_words
from shardplan.request.constraints import DEGREES
from shardplan.request.recipe import Recipe
from shardplan.result.fallbacks import describe_fallbacks
from shardplan.result.record import PlanRecord, spelled
from shardplan.result.restore import mesh_of
from shardplan.search.baselines import BEST_RECIPE
from shardplan.units import GIB, show_bytes, show_seconds

# A smaller gain over the best recipe, or a smaller part of one, is not worth a mention.
_LEAST_GAIN = 0.005
_MORE = (
    'explain() says why. picture() draws "time", "baselines", "memory", "shards" or "layer", and'
    ' table() lists "operators", "collectives", "baselines" or "stages".'
)


def summary(plan: PlanRecord) -> str:
    """What `shardplan plan` and `print(plan)` show."""
    blocks = [repr(answer(plan)), repr(asked(plan))]
    blocks += [f"{table!r}\n{note}".rstrip() for table, note in tables(plan) if table]
    return "\n\n".join(blocks)


def summary_html(plan: PlanRecord) -> str:
    """The summary as a notebook shows it."""
    page = Page([*answer(plan).facts, *asked(plan).facts], {})
    return stacked(page, *itertools.chain(*tables(plan)), _MORE)


def answer(plan: PlanRecord) -> Page:
    """The plan's time, its memory and what it does."""
    mesh = f"{mesh_of(plan)}" + (f", in each of {plan.stages} stages" if plan.stages > 1 else "")
    facts = [
        ("Step time", [*_time(plan)]),
        ("Serving", [*_serving(plan)]) if plan.serving else ("Speed", [_speed(plan)]),
        ("Memory", [*_memory(plan)]),
        ("Mesh", [mesh, *_named_axes(plan)]),
        ("Plan", in_words(plan)),
    ]
    if plan.target:
        facts.append(("Target", [_target(plan)]))
    if gain := _against_best_recipe(plan):
        facts.append(("Gain", [gain]))
    facts.append(("Run", [how_to_run(plan)]))
    if plan.settings:
        facts.append(("Advice", [*advice(plan, plan.settings)]))
    if plan.fallbacks:
        facts.append(("Unsplit", [describe_fallbacks(plan)]))
    return Page(facts, {})


def tables(plan: PlanRecord) -> list[tuple[Table, str]]:
    """The baselines and the matmuls, each with any sentence that follows it."""
    flags = str(_best_recipe(plan) or "")
    return [(baselines(plan), flags and f"The best recipe is {flags}"), matmuls(plan)]


def _best_recipe(plan: PlanRecord) -> Recipe | None:
    best = plan.baselines[BEST_RECIPE].get("recipe") if BEST_RECIPE in plan.baselines else None
    return Recipe(**best) if best else None


def _against_best_recipe(plan: PlanRecord) -> str | None:
    """Whether a plan of layouts beats the best recipe, and the kinds of time that it saves most."""
    best = plan.baselines.get(BEST_RECIPE)
    if plan.recipe or best is None or not (seconds := best["step_seconds"]):
        return None
    if not best["fits"]:
        return None if plan.stopped_early else "It fits, and no recipe does."
    least, share = _LEAST_GAIN * seconds, 1 - plan.step_seconds / seconds
    if share < _LEAST_GAIN:
        return f"None to speak of: the best recipe takes {show_seconds(seconds)}."
    saved = {
        kind: theirs - plan.seconds_by_kind.get(kind, 0)
        for kind, theirs in best.get("seconds_by_kind", {}).items()
        if kind != "hidden_communication"
    }
    ranked = sorted(saved, key=lambda kind: -saved[kind])
    causes = [f"{spelled(k)} {show_seconds(saved[k])} less" for k in ranked[:2] if saved[k] > least]
    causes += [f"{spelled(k)} {show_seconds(-saved[k])} more" for k in ranked if saved[k] < -least]
    return f"{share:.1%} less time than the best recipe, at these prices" + (
        f": {listed(causes)}." if causes else "."
    )


def _named_axes(plan: PlanRecord) -> Iterator[str]:
    """An axis that is named like a recipe's flag is not held to that role."""
    sizes = {name.lower(): size for name, size in zip(plan.mesh_axes, plan.mesh, strict=True)}
    counts = {flag: sizes[flag] for flag in (*DEGREES, "pp") if flag in sizes}
    if plan.recipe or plan._context.request.constraints.shapes_matmuls or not counts:
        return
    text = "The names are only labels, so any axis may split anything."
    if "pp" in counts:
        yield f"{text} For pipeline stages, give --pp {counts['pp']} in place of that axis."
    elif recipe := _best_recipe(plan):
        degrees = Recipe(recipe.dp, recipe.tp, recipe.cp, recipe.ep)
        yield f"{text} To hold the axes to their names, add {str(degrees) or '--dp 1'}."
    elif plan.stopped_early:
        yield text
    else:
        yield f"{text} No recipe gives the axes the roles that they are named for."


def _time(plan: PlanRecord) -> Iterator[str]:
    gap = f"gap {plan.gap:.2%}" + (", optimal" if plan.status == "optimal" else "")
    bound = f"; no plan searched can beat {show_seconds(plan.lower_bound_seconds)} ({gap})"
    yield show_seconds(plan.step_seconds) + ("" if plan._is_estimate else bound)
    if plan._gap_without_left_out < plan.gap and not plan.stopped_early:
        untried = counted(plan._context.searched.left_out, "candidate")
        others = f"On the others the gap is {plan._gap_without_left_out:.2%}."
        yield f"That bound is loose: {untried} went untried. {others}"
    seconds = dict(plan.seconds_by_kind)
    hidden = seconds.pop("hidden_communication")
    parts = [f"{spelled(kind)} {show_seconds(each)}" for kind, each in seconds.items() if each]
    yield ", ".join(parts) + (f"; {show_seconds(hidden)} of traffic hidden" if hidden else "")
    if plan.smallest_step_seconds is not None:
        least = show_seconds(plan.smallest_step_seconds)
        yield f"That is at the largest sizes. At the smallest, a step takes {least}."
    if plan.step_seconds_range:
        low, high = map(show_seconds, plan.step_seconds_range)
        yield f"Expect {low} to {high}, to judge by 8 in 10 measured runs of this kind."
    else:
        yield "The prediction's error has no known range, for this engine and kind of job."


def _target(plan: PlanRecord) -> str:
    target, free = plan._context.request.engine, plan.unrestricted_step_seconds
    text = f"what {target.title} can run"
    if not plan._context.request.fuses_operators:
        text += ", one operator at a time"
    if plan._is_estimate or is_chosen_with_prompts(plan) or plan._context.request.backend:
        return text
    if free is None:
        return f"{text}; what that costs is not known"
    if plan.step_seconds <= free:
        return f"{text}, which costs nothing"
    cost = plan.step_seconds / max(free, 1e-9) - 1
    without = "at its prices but with any layouts" if plan.recipe else "with no target"
    return f"{text}, which costs {cost:.2%}: {without}, a step takes {show_seconds(free)}"


def _speed(plan: PlanRecord) -> str:
    utilisation = f"{plan.utilization:.1%} utilisation of the devices' peak FLOP/s"
    if plan.tokens_per_second is None:
        return utilisation
    return f"{plan.tokens_per_second:,.0f} tokens/s, {utilisation}"


def _serving(plan: PlanRecord) -> Iterator[str]:
    serving, request = plan.serving, plan._context.request.serving
    assert serving and request
    per_token = f"{show_seconds(serving['token_seconds'])} per token"
    if shared := serving["shared_token_seconds"]:
        per_token += f", or {show_seconds(shared)} when new prompts share the steps"
    yield f"{per_token}; {serving['tokens_per_second_per_device']:,.0f} tokens/s per device"
    if first := serving["first_token_seconds"]:
        yield f"{show_seconds(first)} to the first token of a prompt of {request.prompt_tokens:,}"
    if shared and not plan.recipe and plan._context.cluster.devices > 1:
        yield "The layout is the quickest without prompts; sweep --latency tries smaller replicas."
    largest, engine = serving["largest_batch"], plan._context.request.engine
    if largest and plan._context.fit:
        yield f"The largest batch that {engine.title} holds under this recipe is {largest:,}."
    elif largest:
        yield f"The largest batch that fits this layout is {largest:,}; an engine holds fewer."
    else:
        yield "No batch fits."


def _memory(plan: PlanRecord) -> Iterator[str]:
    device, limit = plan._context.cluster.device, plan.memory_limit_bytes
    text = f"{show_bytes(plan.peak_memory_bytes)} per device at the peak, of {show_bytes(limit)}"
    reserved = f"{device.memory_bytes / GIB:.4g} GiB less a"
    reserved += f" {device.reserve_bytes / GIB:.3g} GiB reserve"
    if limit == device.usable_bytes:
        text += f" ({reserved})"
    elif limit > device.usable_bytes:
        text += f" (a what-if: the device has only {show_bytes(device.usable_bytes)} free,"
        text += f" {reserved})"
    yield text if plan.peak_memory_bytes <= limit else f"Doesn't fit: {text}"
    kinds = {spelled(kind): size for kind, size in plan.memory_bytes_by_kind.items() if size}
    if plan.peak_memory_bytes >= GIB:
        yield "GiB: " + ", ".join(f"{kind} {size / GIB:,.2f}" for kind, size in kinds.items())
    else:
        yield ", ".join(f"{kind} {show_bytes(size)}" for kind, size in kinds.items())
    if plan.host_memory_bytes:
        text = f"{show_bytes(plan.host_memory_bytes)} of each node's main memory, of"
        text += f" {show_bytes(plan._host_limit_bytes)}"
        is_within = plan.host_memory_bytes <= plan._host_limit_bytes
        yield f"It offloads {text}." if is_within else f"Doesn't fit: it offloads {text}."
    if (fit := plan._context.fit) and fit[:2] != (plan.peak_memory_bytes, limit):
        title, (needed, room) = plan._context.request.engine.title, map(show_bytes, fit[:2])
        text = f"its own budget, {title} needs {needed} of {room}{fit.when}."
        yield f"By {text}" if fit.spare_bytes >= 0 else f"Doesn't fit: by {text}"

"""What an estimate read from its settings files, and the changes that it suggests to them."""

from collections.abc import Iterator

from shardplan.engines.transformers.settings.advice import LEAST_TIME_SAVED
from shardplan.engines.transformers.settings.changes import in_words
from shardplan.render.text import listed
from shardplan.result.record import AdviceRecord, PlanRecord, SettingsRecord
from shardplan.units import show_bytes, show_seconds


def what_was_read(settings: SettingsRecord) -> Iterator[str]:
    """The summary's `Settings` paragraphs."""
    yield listed(settings["files"])
    if settings["assumed"]:
        yield f"Priced with {listed(settings['assumed'])}, since no file says otherwise."
    if settings["unmodelled"]:
        yield f"Not modelled: {'; '.join(settings['unmodelled'])}."


def advice(plan: PlanRecord, settings: SettingsRecord) -> Iterator[str]:
    """The summary's `Advice` paragraphs: a heading for each way, and then its changes."""
    ways = settings["advice"]
    if not ways and plan.fits:
        yield f"No change that was tried saves {LEAST_TIME_SAVED:.0%} of the step, and fits."
        return
    if not (ways and ways[0]["changes"][-1]["fits"]):
        yield f"No change that was tried makes it fit; {_what_is_left(plan, ways)}."
    for number, way in enumerate(ways, start=1):
        yield f"{number}. {_outcome(plan, way)}" + (f": {way['flags']}" if way["flags"] else ".")
        yield from _changes(plan, way)
    if any(way["flags"] for way in ways):
        has_flags = all(change["flags"] for way in ways for change in way["changes"])
        first = "" if has_flags else "make any change that has no flag, "
        yield (
            f"For a whole file, {first}add those flags and --output, and export --to"
            f" {settings['tool']}."
        )


def _what_is_left(plan: PlanRecord, ways: list[AdviceRecord]) -> str:
    """To try, after the nearest way if there is one."""
    fit = plan._context.fit
    if ways[0]["changes"][-1]["at_start_up"] if ways else fit and fit.is_at_start_up:
        return "each device loads all the weights, so try devices with more memory"
    return "try a shorter --seq, or more devices"


def _outcome(plan: PlanRecord, way: AdviceRecord) -> str:
    last = way["changes"][-1]
    memory, time = show_bytes(last["memory_bytes"]), show_seconds(last["step_seconds"])
    if not last["fits"]:
        return f"The nearest takes {memory}"
    if plan.fits:
        return f"{1 - last['step_seconds'] / plan.step_seconds:.0%} less time, {time} in {memory}"
    return f"Fits in {memory}, at {time} a step"


def _changes(plan: PlanRecord, way: AdviceRecord) -> Iterator[str]:
    """Each is compared with the run after those before it."""
    fit, seconds = plan._context.fit, plan.step_seconds
    needed = max(plan.peak_memory_bytes, fit.needed_bytes if fit else 0)
    for change in way["changes"]:
        more_bytes, more_time = (
            change["memory_bytes"] - needed,
            change["step_seconds"] / seconds - 1,
        )
        gains = f"{show_bytes(abs(more_bytes))} {'more' if more_bytes > 0 else 'less'}"
        gains += f", {more_time:+.0%} time" if round(more_time, 2) else ", the same time"
        maths = f" It changes the maths: {change['alters']}." if change["alters"] else ""
        yield f"- {in_words(change['settings'])}: {gains}.{maths}"
        needed, seconds = change["memory_bytes"], change["step_seconds"]

"""`Plan.sweep`: plans over ranges of memory, devices and batches."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardplan.analysis.budget import Budget
from shardplan.analysis.points import RULED_OUT, Explorer, Point, Setting
from shardplan.analysis.rows import Row, Sweep, row_of, table_of
from shardplan.counts import split_counts
from shardplan.errors import ShardplanError
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.names import find_preset
from shardplan.planner.rebatching import batch_of
from shardplan.planner.replan import changed_limit, graph_of, warn_of_a_new_what_if
from shardplan.render.tables import show_amount
from shardplan.request.constraints import checked_count
from shardplan.request.request import checked_progress, parse_memory
from shardplan.result.record import PlanRecord
from shardplan.search.warm_start import WarmStart
from shardplan.sizes import without_numpy
from shardplan.units import parse_seconds, show_seconds

MAX_POINTS = 1_000
# Under a latency limit, a replica's batches are by default these, for as long as they fit.
_BATCHES = [2**power for power in range(13)]


class Ranges(NamedTuple):
    """The values to sweep over, as a caller gives them."""

    memory: object
    device: object
    devices: object
    batch: object
    scale_batch: bool


def sweep(
    plan: PlanRecord,
    warm_start: WarmStart | None,
    ranges: Ranges,
    budget: Budget,
    latency: str | float | None,
    progress: Callable[[int, int], None] | None,
) -> Sweep:
    """Plan each point. Rows are in the order given, though the largest limits are solved first."""
    report, planned = checked_progress(progress), plan._context.cluster
    most_seconds = None if latency is None else _latency(plan, latency)
    fewest, largest = _is_word(ranges.devices, "fewest"), _is_word(ranges.batch, "largest")
    if largest and (fewest or ranges.scale_batch):
        other = "--devices fewest" if fewest else "--scale-batch"
        raise ShardplanError(f"--batch largest can't go with {other}; drop one")
    clusters, batches, limits = _values(plan, ranges, serves=latency is not None)
    for cluster in clusters:
        budget.hourly(cluster)
    for cluster in {each.device: each for each in clusters}.values():
        most_bytes = max(changed_limit(plan, limit, cluster) for limit in limits)
        warn_of_a_new_what_if(plan, most_bytes, cluster)
    explorer = Explorer(plan, warm_start, accumulates=not largest, revisits=len(limits) > 1)

    def scaled(setting: Setting) -> Setting:
        if not (ranges.scale_batch and setting.batch):
            return setting
        batch = setting.batch * setting.cluster.devices // planned.devices
        return setting._replace(batch=max(1, batch))

    def point(setting: Setting) -> Point:
        if fewest:
            return explorer.fewest_devices(setting, scaled)
        return (explorer.largest_batch if largest else explorer.point)(scaled(setting))

    rows: list[Row] = []
    total = len(clusters) * len(batches) * len(limits)
    for number, cluster in enumerate(clusters):
        for done, batch in enumerate(batches, number * len(batches)):
            by_limit: dict[int | None, Row] = {}
            for limit in sorted(set(limits), key=lambda each: -(each or 0)):
                report(done * len(limits) + len(by_limit), total)
                by_limit[limit] = row_of(point(Setting(cluster, batch, limit)), budget)
            rows += [by_limit[limit] for limit in limits]
            if batches is _BATCHES and all(map(_overflows, by_limit.values())):
                break
    explorer.check_some_point_was_possible()
    title = plan._context.graph["name"]
    if plan._is_estimate:
        title += ", searched under its flags"
    if fewest:
        title += ": the fewest devices that fit"
    if largest:
        title += ": the largest batch that fits with no micro-batches"
    if most_seconds:
        title += f". {_mark_the_best(rows, most_seconds)}"
    sought = "devices" if fewest else "batch" if largest else None
    return table_of(rows, budget, bool(plan.serving), title, sought)


def _overflows(row: Row) -> bool:
    return not (row["fits"] or row["note"].startswith(RULED_OUT))


def _values(
    plan: PlanRecord, ranges: Ranges, serves: bool
) -> tuple[list[Cluster], list[Any], list[Any]]:
    """The clusters, batches and limits."""
    planned, devices, batch = plan._context.cluster, ranges.devices, ranges.batch
    if serves and devices is None:
        devices = [*(2**n for n in range((planned.devices - 1).bit_length())), planned.devices]
    types = [_cluster(name, planned) for name in _listed(ranges.device, "device")]
    counts = _counts(None if _is_word(devices, "fewest") else devices, "devices", planned.devices)
    batches = _BATCHES
    if not (serves and batch is None):
        given = None if _is_word(batch, "largest") else batch
        batches = _counts(given, "batch", batch_of(graph_of(plan)))
    memory = ranges.memory
    if isinstance(memory, str):  # a size ends in its unit, so a comma after a digit is inside one
        memory = re.split(r"(?<!\d),", memory)
    limits = [None if each is None else parse_memory(each) for each in _listed(memory, "memory")]
    if (total := len(types) * len(counts) * len(batches) * len(limits)) > MAX_POINTS:
        raise ShardplanError(f"{total:,} points is past the limit of {MAX_POINTS:,}; give fewer")
    return [each._resized(count) for each in types for count in counts], batches, limits


def _latency(plan: PlanRecord, given: str | float) -> float:
    """Text needs a unit. A number is seconds."""
    if not plan.serving:
        raise ShardplanError("a latency is the time per token of decoding; plan with --decode")
    if not (seconds := parse_seconds(without_numpy(given), "latency", "50ms")):
        raise ShardplanError(f"latency is {given!r}; give a time above 0, like 50ms")
    return seconds


def _mark_the_best(rows: list[Row], most_seconds: float) -> str:
    """Mark the row with the most tokens for each device, or the least cost if there are prices."""
    fitting, limit = [row for row in rows if row["fits"]], show_seconds(most_seconds)
    for row in fitting:
        if row["token_seconds"] > most_seconds:
            _add_note(row, "too slow")
    if not (quick := [row for row in fitting if row["token_seconds"] <= most_seconds]):
        return f"Nothing that fits is within {limit} a token."
    best = min(quick, key=lambda row: (row.get("cost") or 0, -row["tokens_per_second_per_device"]))
    _add_note(best, "best")
    cost = "" if best.get("cost") is None else f", for a cost of {show_amount(best['cost'])}"
    return (
        f"Best within {limit} a token: a batch of {best['batch']:,} on {best['devices']:,} x"
        f" {best['device']}, at {show_seconds(best['token_seconds'])} and"
        f" {best['tokens_per_second_per_device']:,.0f} tokens/s per device{cost}."
    )


def _add_note(row: Row, note: str) -> None:
    row["note"] = f"{note}; {row['note']}" if row["note"] else note


def _is_word(value: object, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def _listed(values: object, what: str) -> list[Any]:
    """One value, several, or text with commas between them."""
    values = without_numpy(values)
    if isinstance(values, str):
        values = [each.strip() for each in values.split(",")]
    if not isinstance(values, Iterable):
        return [values]
    if not (items := list(itertools.islice(values, MAX_POINTS + 1))):
        raise ShardplanError(f"{what} is empty; give one value or more, or leave it out")
    return items


def _counts(values: object, what: str, default: int | None) -> list[Any]:
    if values is None:
        return [default]
    if isinstance(values, str):
        values = split_counts(values, what)
    word = "fewest" if what == "devices" else "largest"
    return [checked_count(what, each, f"or {word}") for each in _listed(values, what)]


def _cluster(name: str | None, planned: Cluster) -> Cluster:
    """A preset brings its own links and size of node."""
    if name is None:
        return planned
    preset = find_preset(name)
    one = Cluster(preset.device, 1, preset.per_node, preset.link, preset.network)
    return one._resized(planned.devices)

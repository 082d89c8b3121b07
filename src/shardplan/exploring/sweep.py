"""`Plan.sweep`: a table of plans over ranges of memory, devices and batches."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from shardplan.errors import ShardplanError, unknown
from shardplan.exploring.points import Explorer, Point, Setting
from shardplan.exploring.replan import batch_of, graph_of
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.presets import find_preset
from shardplan.hardware.units import TICKS_PER_SECOND, parse_bytes
from shardplan.planner.knobs import checked_count
from shardplan.planner.outcome import ideal_seconds
from shardplan.planner.plan import Plan
from shardplan.planner.request import checked_progress
from shardplan.report.tables import Column, Table, bytes_column, count_column, seconds_column

if TYPE_CHECKING:
    from shardplan.report.pictures import Picture

MAX_POINTS = 1_000
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_SETTINGS = [
    Column("device", "Device"),
    count_column("devices", "Devices"),
    count_column("batch", "Batch"),
    bytes_column("memory_limit_bytes", "Limit"),
]
_RESULTS = [
    Column("fits", "Fits"),
    seconds_column("step_seconds", "Step time"),
    Column("gap", "Gap", "{:.2%}".format),
    count_column("tokens_per_second", "Tokens/s"),
    Column("utilization", "Utilisation", "{:.1%}".format),
    bytes_column("peak_memory_bytes", "Memory"),
    Column("mesh", "Mesh"),
    count_column("stages", "Stages"),
    count_column("micro_batches", "Micro-batches"),
]
_DAYS, _COST = Column("days", "Days", "{:,.2f}".format), count_column("cost", "Cost")
_NOTE = Column("note", "Note")


@dataclass(frozen=True, repr=False)
class Sweep(Table):
    """A table with a row for each point."""

    def plot(self, y: str | None = None) -> "Picture":
        """One column of figures against the setting that varies most, with a line for the others.

        By default that is step time, or tokens per second where the batch or the devices vary.
        """
        from shardplan.report.pictures import Axis, line_plot

        rows, shown = list(self), {each.key: each for each in self.columns if each.show}
        counts = {each: len({row[each.key] for row in rows}) for each in _SETTINGS}
        x = max(_SETTINGS[1:], key=counts.__getitem__)
        is_scaled = x.key != "memory_limit_bytes" and any(r["tokens_per_second"] for r in rows)
        if (y := y or ("tokens_per_second" if is_scaled else "step_seconds")) not in shown:
            raise unknown("column of figures", y, shown)
        apart = [each for each in _SETTINGS if each != x and counts[each] > 1]
        for each in apart[::-1]:  # such as a batch that follows the devices
            others = [x, *(own for own in apart if own != each)]
            if len({tuple(row[own.key] for own in others) for row in rows}) == len(rows):
                apart = apart if each.key == "device" else others[1:]
        series: dict[str, list[tuple[float, float | None]]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: row[x.key] or 0):
            label = ", ".join(_labelled(each, row[each.key]) for each in apart)
            series[label or row["device"]].append((row[x.key] or 0, row[y]))
        x_axis = Axis(x.title, x.show or str, log=x.key != "memory_limit_bytes")
        return line_plot(self.title, x_axis, Axis(shown[y].title, shown[y].show or str), series)


def _labelled(column: Column, value: Any) -> str:
    return f"{column.title.lower()} {column.show(value)}" if column.show else str(value)


def sweep(
    plan: Plan,
    memory: Iterable[str | float] | str | float | None,
    device: Iterable[str] | str | None,
    devices: Iterable[int] | int | str | None,
    batch: Iterable[int] | int | str | None,
    scale_batch: bool,
    tokens: float | str | None,
    price: float | Mapping[str, float] | None,
    progress: Callable[[int, int], None] | None,
) -> Sweep:
    """Rows are in the order given, though the largest limits are solved first."""
    report, graph, own = checked_progress(progress), graph_of(plan), plan._context.cluster
    fewest, largest = _is_word(devices, "fewest"), _is_word(batch, "largest")
    if largest and (fewest or scale_batch):
        raise ShardplanError(
            "the largest batch needs a number of devices, and isn't scaled; drop one"
        )
    budget = _Budget(plan, tokens, price)
    clusters = [_cluster(name, own) for name in _listed(device, "device")]
    counts = _counts(None if fewest else devices, "devices", own.devices)
    batches = _counts(None if largest else batch, "batch", batch_of(graph))
    limits = [each and parse_bytes(each, "memory") for each in _listed(memory, "memory")]
    if (total := len(clusters) * len(counts) * len(batches) * len(limits)) > MAX_POINTS:
        raise ShardplanError(f"{total:,} points is past the limit of {MAX_POINTS:,}; give fewer")
    for each in clusters:
        budget.hourly(each)

    def scaled(setting: Setting) -> Setting:
        if not (scale_batch and setting.batch):
            return setting
        return setting._replace(
            batch=max(1, setting.batch * setting.cluster.devices // own.devices)
        )

    explorer = Explorer(plan, accumulates=not largest, revisits=len(limits) > 1)
    rows: list[dict[str, object]] = []
    groups = [(replace(c, devices=n), size) for c in clusters for n in counts for size in batches]
    for cluster, size in groups:
        found: dict[int | None, dict[str, object]] = {}
        for limit in sorted(set(limits), key=lambda each: -(each or 0)):
            report(len(rows) + len(found), total)
            setting = Setting(cluster, size, limit)
            if fewest:
                point = explorer.fewest_devices(setting, scaled)
            else:
                point = (explorer.largest_batch if largest else explorer.point)(scaled(setting))
            found[limit] = _row(point, budget)
        rows += [found[limit] for limit in limits]
    columns = [*_SETTINGS, *_RESULTS, *budget.columns, _NOTE]
    title = graph.name + ": the fewest devices that fit" * fewest
    title += ": the largest batch that fits with no micro-batches" * largest
    return Sweep(columns, [[row.get(each.key) for each in columns] for row in rows], title)


def _is_word(value: object, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def _listed(values: object, what: str) -> list[Any]:
    """One value, several, or text with commas between them."""
    if isinstance(values, str):
        values = [each.strip() for each in values.split(",")]
    found = (
        list(itertools.islice(values, MAX_POINTS + 1)) if isinstance(values, Iterable) else [values]
    )
    if not found:
        raise ShardplanError(f"{what} is empty; give one value or more, or leave it out")
    return found


def _counts(values: object, what: str, default: int | None) -> list[Any]:
    if values is None:
        return [default]
    word = "fewest" if what == "devices" else "largest"
    return [checked_count(what, each, f"or {word}") for each in _listed(values, what)]


def _cluster(name: str | None, own: Cluster) -> Cluster:
    """A preset brings its own links and size of node."""
    return own if name is None else Cluster.preset(name, own.devices)


class _Budget:
    """Days and cost to train on some tokens."""

    def __init__(
        self, plan: Plan, tokens: float | str | None, price: float | Mapping[str, float] | None
    ) -> None:
        if price is not None and tokens is None:
            raise ShardplanError("a price needs tokens to train on; give both, like 15T and 2.5")
        if tokens is not None and not plan.tokens_per_second:
            raise ShardplanError("the graph doesn't say how many tokens a step has; set its tokens")
        self._tokens, self._price = None if tokens is None else _tokens(tokens), price
        self.columns = [_DAYS] * (tokens is not None) + [_COST] * (price is not None)

    def hourly(self, cluster: Cluster) -> float | None:
        """The price of one device for an hour."""
        price: object = self._price
        if isinstance(price, Mapping):
            prices = {find_preset(name).device.name: each for name, each in price.items()}
            if (price := prices.get(cluster.device.name)) is None:
                raise ShardplanError(f"no price is given for {cluster.device.name}; add one")
        if price is not None and not (isinstance(price, Real) and 0 <= float(price) < math.inf):
            raise ShardplanError(f"price is {price!r}; give one device's for an hour, like 2.5")
        return None if price is None else float(price)

    def figures(self, cluster: Cluster, tokens_per_second: float | None) -> dict[str, float | None]:
        if not (self._tokens and tokens_per_second):
            return {}
        hours, price = self._tokens / tokens_per_second / 3600, self.hourly(cluster)
        return {"days": hours / 24, "cost": price and hours * cluster.devices * price}


def _tokens(given: float | str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*([kmbgt]?)", str(given).strip().lower())
    if not (match and float(match[1])):
        raise ShardplanError(f"tokens is {given!r}; give a number, like 15T, 300B or 2e12")
    return float(match[1]) * _MULTIPLES[match[2]]


def _row(point: Point, budget: _Budget) -> dict[str, object]:
    (cluster, batch, _), found, tables = point.setting, point.found, point.tables
    row: dict[str, object] = {"device": cluster.device.name, "devices": cluster.devices}
    row |= {"batch": batch and int(batch), "memory_limit_bytes": point.limit_bytes}
    if not (found and tables):
        return row | {"fits": False, "note": point.note}
    seconds, tokens = found.ticks / TICKS_PER_SECOND, tables.step.graph.tokens
    speed = int(tokens) / seconds if tokens and seconds else None
    return (
        row
        | budget.figures(cluster, speed)
        | {
            "fits": True,
            "step_seconds": seconds,
            "gap": found.ticks / point.bound_ticks - 1 if point.bound_ticks else 0.0,
            "tokens_per_second": speed,
            "utilization": ideal_seconds(tables) / seconds if seconds else 0.0,
            "peak_memory_bytes": found.peak,
            "mesh": "x".join(map(str, found.mesh.sizes)),
            "stages": found.schedule.stages,
            "micro_batches": found.schedule.micro_batches,
        }
    )

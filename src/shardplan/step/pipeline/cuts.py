"""Where a model is cut into pipeline stages."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shardplan.graph.layers import Block
from shardplan.request.recipe import even_layer_counts
from shardplan.solver.problem import Indices, Table
from shardplan.step.pipeline.schedule import Schedule
from shardplan.step.pipeline.stages import Chunks, Stages

# Past this many blocks, only even cuts are tried.
MAX_BLOCKS_TO_CUT = 512

_DealtOut = tuple[list[Chunks], Indices, Indices, Indices]
_even_stages: WeakKeyDictionary[Stages, dict[object, _DealtOut]] = WeakKeyDictionary()


def moves_cuts(stages: Stages, schedule: Schedule) -> bool:
    """Whether a search may cut anywhere. Otherwise the layers are dealt out evenly."""
    return schedule.stages > 1 and schedule.name == "1f1b" and stages.count <= MAX_BLOCKS_TO_CUT


class EvenStages(NamedTuple):
    """By stage: its chunks and their ends, its blocks by kind, and its micro-batches in flight.

    Where two of a stage's chunks meet, nothing crosses, so they count as the model's own ends.
    """

    cuts: list[Chunks]
    starts: Indices
    stops: Indices
    counts: Indices
    in_flight: Table


def even_stages(stages: Stages, schedule: Schedule) -> EvenStages:
    """Those of a schedule, with the layers dealt out as evenly as they go."""
    known = _even_stages.setdefault(stages, {})
    if (key := (schedule.stages, schedule.virtual_stages, schedule.name)) not in known:
        known[key] = _dealt_out(stages, schedule)
    in_flight = list(map(schedule.least_in_flight, range(schedule.stages)))
    return EvenStages(*known[key], np.array(in_flight, dtype=float))


def _dealt_out(stages: Stages, schedule: Schedule) -> _DealtOut:
    cuts = _even_cuts(stages.blocks, schedule)
    starts, stops = np.array([[(each.start, each.stop) for each in own] for own in cuts]).T
    totals = stages.running_counts
    counts = (totals[stops] - totals[starts]).sum(axis=0)
    meet = stops[:-1] == starts[1:]
    starts[1:][meet], stops[:-1][meet] = 0, stages.count
    return cuts, starts.T, stops.T, counts


def loaded(stages: Stages, schedule: Schedule, stage: int, chunks: Chunks) -> tuple[Indices, float]:
    """A stage's blocks by kind, and the fewest micro-batches that any has in flight."""
    totals = stages.running_counts
    counts = sum((totals[each.stop] - totals[each.start] for each in chunks), start=totals[0])
    return counts, schedule.least_in_flight(stage)


def _even_cuts(blocks: Sequence[Block], schedule: Schedule) -> list[Chunks]:
    if schedule.stages == 1:
        return [(range(len(blocks)),)]
    starts = [number for number, block in enumerate(blocks) if block.starts_a_stage]
    counts = even_layer_counts(len(starts), schedule.stages * schedule.virtual_stages)
    later = range(starts[-1] + 1, len(blocks))
    starts.append(next((number for number in later if not blocks[number].is_joined), len(blocks)))
    cuts = [0, *(starts[count] for count in itertools.accumulate(counts[:-1])), len(blocks)]
    by_stage: list[Chunks] = [()] * schedule.stages
    for chunk, ends in enumerate(itertools.pairwise(cuts)):
        by_stage[schedule.stage_of(chunk)] += (range(*ends),)
    return by_stage


def best_cuts(costs: Table, schedule: Schedule) -> tuple[float, list[Chunks]]:
    """The quickest 1F1B step, given a cost for each stage, first block, and blocks less one.

    It goes from the last stage to the first. The stages from some block on matter to the earlier
    ones in two ways: their total cost, and the longest path that starts among them. So it keeps
    each way to cut them that no other beats in both, and that may beat the most even cuts.
    """
    slowest, even = _most_even(costs)
    if slowest == math.inf:
        return math.inf, []
    known_ns = schedule.step_ns(
        [costs[s, run.start, len(run) - 1] for s, (run,) in enumerate(even)]
    )
    costs = np.where(costs * schedule.micro_batches / schedule.passes > known_ns + 1, np.inf, costs)
    least_before = _least_totals_before(costs)
    lengths = np.arange(1, costs.shape[2] + 1)
    starts, totals, longest = np.array([costs.shape[1]]), np.zeros(1), np.zeros(1)
    kept_by_stage = []
    for stage in reversed(range(schedule.stages)):
        rest, length = np.nonzero(starts[:, np.newaxis] >= lengths)
        starts = starts[rest] - lengths[length]
        own, before = costs[stage, starts, length], least_before[stage, starts]
        able = np.flatnonzero(own + before < np.inf)
        rest, starts, own, before = rest[able], starts[able], own[able], before[able]
        through_own = schedule.from_stage(stage, own, totals[rest])
        totals, longest = own + totals[rest], own / schedule.passes + longest[rest]
        longest = np.maximum(longest, through_own)
        hopeful = np.flatnonzero(longest + before / schedule.passes <= known_ns + 2)
        kept = hopeful[_unbeaten(starts[hopeful], totals[hopeful], longest[hopeful])]
        starts, totals, longest = starts[kept], totals[kept], longest[kept]
        kept_by_stage.append((starts, own[kept], rest[kept]))
    at, firsts, chosen = int(np.maximum(longest, totals / schedule.stages).argmin()), [], []
    for starts, own, rest in reversed(kept_by_stage):
        firsts.append(int(starts[at]))
        chosen.append(float(own[at]))
        at = rest[at]
    runs = itertools.pairwise([*firsts, costs.shape[1]])
    return schedule.step_ns(chosen), [(range(*ends),) for ends in runs]


def _unbeaten(groups: Indices, first: Table, second: Table) -> Indices:
    """The places of the entries for which none of their group is as low in both figures."""
    order = np.lexsort((second, first, groups))
    # Ranks that fall from each group to the next let one running minimum serve all the groups.
    ranks = np.unique(second[order], return_inverse=True)[1] - groups[order] * len(order)
    is_lowest_yet = np.ones(len(order), dtype=bool)
    is_lowest_yet[1:] = ranks[1:] < np.minimum.accumulate(ranks)[:-1]
    return order[is_lowest_yet]


def _least_totals_before(costs: Table) -> Table:
    """By stage and first block: the least that the earlier stages cost together."""
    stages, blocks, longest = costs.shape
    ends = np.arange(blocks)[:, np.newaxis] + np.arange(1, longest + 1)
    least = np.full((stages, blocks + longest + 1), np.inf)
    least[0, 0] = 0
    for stage in range(stages - 1):
        np.minimum.at(least[stage + 1], ends, least[stage, :blocks, np.newaxis] + costs[stage])
    return least


def _most_even(costs: Table) -> tuple[float, list[Chunks]]:
    """The least cost of the slowest stage over all ways to cover the blocks, and that way."""
    _, blocks, longest = costs.shape
    ends = np.arange(blocks)[:, np.newaxis] + np.arange(1, longest + 1)
    # The best for the stages still to come, if they start at each block.
    rest = np.full(blocks + longest + 1, np.inf)
    rest[blocks] = 0
    lengths = []
    for stage_costs in costs[::-1]:
        joined = np.maximum(stage_costs, rest[ends])
        lengths.append(joined.argmin(axis=1) + 1)
        rest[:blocks], rest[blocks] = joined.min(axis=1), np.inf
    cuts: list[Chunks] = []
    start = 0
    for length in lengths[::-1] if rest[0] < np.inf else ():
        cuts.append((range(start, start := start + int(length[start])),))
    return float(rest[0]), cuts

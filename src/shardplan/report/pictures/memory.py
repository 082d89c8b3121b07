"""Memory over the step, by kind, against the limit."""

import numpy as np

from shardplan.render.canvas import LEFT, LINE, RIGHT, Canvas, Picture, through
from shardplan.render.frame import Axis, Scale, frame
from shardplan.result.record import PlanRecord, spelled
from shardplan.result.stage_readout import StageReadout
from shardplan.units import GIB, show_bytes

# With more moments than this, each column shows the worst of several.
_MOST_COLUMNS = 240
# A limit further above the peak than this would flatten the picture, and is only stated.
_MOST_HEADROOM = 5
# A step with a cache has no gradients.
_PAINTS = {"weights": 0, "gradients": 1, "kv_cache": 1, "optimizer": 2, "activations": 3}
_PAINTS |= {"temporaries": 4}


def memory(plan: PlanRecord, stage: StageReadout, number: int) -> Picture:
    """Of one stage, which has this number."""
    kinds, limit = stage.memory_profile(), plan.memory_limit_bytes
    tops = np.cumsum([np.zeros_like(kinds["weights"]), *kinds.values()], axis=0)
    total = tops[-1]
    worst, peak = int(total.argmax()), float(total.max())
    has_limit = limit <= _MOST_HEADROOM * peak
    notes = [
        f"The peak is {show_bytes(peak)}, {'over' if peak > limit else 'under'} a limit of"
        f" {show_bytes(limit)}{'' if has_limit else ', which is far above the plot'}."
    ]
    if plan.stages > 1:
        notes.append(f"This is stage {number}, the fullest, while it holds the most micro-batches.")
    canvas = Canvas(
        f"Memory over {'a micro-batch' if plan.micro_batches > 1 else 'a step'}", *notes
    )
    highest = max(peak, limit * has_limit, 1)
    name, unit = ("GiB", GIB) if highest >= GIB else ("MiB", 2**20)
    axis = Axis(f"{name} on each device", lambda size: f"{size / unit:,g}", unit=unit)
    left, up = frame(canvas, axis, [0, highest])
    along = Scale(0, len(total), left, RIGHT)
    columns = np.array_split(np.arange(len(total)), min(len(total), _MOST_COLUMNS))
    edges = [
        [
            (along(end), up(top[own[total[own].argmax()]]))
            for own in columns
            for end in (own[0], own[-1] + 1)
        ]
        for top in tops
    ]
    used = [(at, kind, own) for at, (kind, own) in enumerate(kinds.items()) if own.any()]
    for at, kind, _ in used:
        outline = through([*_corners(edges[at + 1]), *_corners(edges[at])[::-1]])
        canvas.line(
            f"{outline}z", spelled(kind), fill=canvas.paint(_PAINTS[kind]), stroke_width=0.4
        )
    if has_limit:
        ends = [(left, up(limit)), (RIGHT, up(limit))]
        canvas.line(through(ends), "limit", stroke_width=1.5, stroke_dasharray="6 3")
    canvas.line(_pointer(along(worst + 0.5), up(peak)), "peak", fill="currentColor")
    _passes(canvas, along, stage.turn, up.start)
    if has_limit:
        canvas.line(f"M{LEFT} {canvas.y + 8}h24", stroke_width=1.5, stroke_dasharray="6 3")
        _entry(canvas, "the limit", limit)
    canvas.line(_pointer(LEFT + 12, canvas.y + 13), fill="currentColor")
    _entry(canvas, "the peak, which is made of", peak, bold=True)
    for _, kind, own in reversed(used):
        canvas.box(LEFT, canvas.y + 1, 24, LINE - 2, fill=canvas.paint(_PAINTS[kind]))
        _entry(canvas, spelled(kind), own[worst])
    return canvas.picture()


def _corners(edge: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Without the points inside a level run."""
    inner = zip(edge, edge[1:], edge[2:], strict=False)
    return [edge[0], *(b for a, b, c in inner if not a[1] == b[1] == c[1]), edge[-1]]


def _pointer(x: float, y: float) -> str:
    return f"{through([(x, y)])}l-4-8h8z"


def _passes(canvas: Canvas, along: Scale, turn: int | None, bottom: float) -> None:
    """Name the two halves of the horizontal axis."""
    middle = along.end if turn is None else along(turn + 0.5)
    canvas.text((along.start + middle) / 2, bottom + 12, "forward pass", "middle")
    if turn is not None:
        canvas.line(f"M{middle:.1f} {bottom}v18")
        canvas.text((middle + along.end) / 2, bottom + 12, "backward pass", "middle")
    canvas.y += 2 * LINE - 4


def _entry(canvas: Canvas, label: str, size_bytes: float, *, bold: bool = False) -> None:
    canvas.text(LEFT + 32, canvas.y + LINE / 2, label, bold=bold)
    canvas.text(LEFT + 300, canvas.y + LINE / 2, show_bytes(size_bytes), "end", bold=bold)
    canvas.y += LINE + 2

"""A pipeline's schedule: what each stage does, from the start of a step to its end."""

from shardplan.errors import ShardplanError
from shardplan.render.canvas import INK, LEFT, LINE, RIGHT, Canvas, Picture, paint, text_width
from shardplan.request.recipe import SCHEDULE_TITLES
from shardplan.search.solution import Solution
from shardplan.step.pipeline.order import PassKind, Timed, timed
from shardplan.step.pipeline.schedule import Schedule
from shardplan.units import NS_PER_SECOND, show_seconds

_LABELS: dict[PassKind, str] = {
    "forward": "forward pass",
    "backward": "backward pass",
    "inputs": "backward pass, for the inputs alone",
    "weights": "backward pass, for the weights alone",
}
_ROW, _MOST_ROWS = 18, 8
# The middle of a long step only repeats, so it is drawn with at most this many groups.
_MOST_GROUPS = 3
# Passes narrower than this have no outline, hatching or tooltip.
_NARROW = 3


def schedule(solution: Solution) -> Picture:
    """A row for each stage, or for some of many. A gap is time that the stage waits."""
    whole = solution.schedule
    if whole.stages == 1:
        raise ShardplanError("the plan is one stage, so it has no schedule; plan with --pp")
    shown = whole._replace(micro_batches=min(whole.micro_batches, _MOST_GROUPS * whole.stages))
    passes = timed(shown, _chunk_seconds(solution))
    step = show_seconds(solution.step_ns / NS_PER_SECOND)
    name = SCHEDULE_TITLES[whole.name] if whole.shares.forward < 1 else "forward only"
    canvas = Canvas(f"The pipeline's schedule: {name}", _note(whole, shown, step))
    left = LEFT + text_width(f"stage {whole.stages - 1}") + 4
    scale = (RIGHT - left) / (max(each.end for each in passes) or 1)
    rows = min(whole.stages, _MOST_ROWS)
    for stage in (row * (whole.stages - 1) // (rows - 1) for row in range(rows)):
        canvas.text(LEFT, canvas.y + _ROW / 2, f"stage {stage}")
        for each in _merged([each for each in passes if each.stage == stage], scale):
            _draw(canvas, each, left + each.start * scale, (each.end - each.start) * scale)
        canvas.y += _ROW + 3
    canvas.y += 4
    for number, (kind, label) in enumerate(_LABELS.items()):
        if any(each.of.kind == kind for each in passes):
            canvas.box(LEFT, canvas.y + 2, LINE, LINE - 4, **paint(number))
            canvas.paragraph(label, LEFT + LINE + 6)
    return canvas.picture()


def _note(whole: Schedule, shown: Schedule, step: str) -> str:
    if shown == whole:
        return f"Time runs to the right, over a step of {step}. Gaps are the bubble."
    return (
        f"Time runs to the right, and gaps are the bubble. This shows {shown.micro_batches} of the"
        f" {whole.micro_batches:,} micro-batches in a step of {step}."
    )


def _chunk_seconds(solution: Solution) -> list[float]:
    """For one micro-batch, in the model's order. A stage's time is shared out by its blocks."""
    by_start: dict[int, float] = {}
    for chunks, point in zip(solution.cuts, solution.points, strict=True):
        seconds = point.cost / solution.schedule.passes / NS_PER_SECOND
        by_start |= {each.start: seconds * len(each) / sum(map(len, chunks)) for each in chunks}
    return [by_start[start] for start in sorted(by_start)]


def _merged(passes: list[Timed], scale: float) -> list[Timed]:
    """Narrow passes that touch become one, of the first one's kind, until it can be seen."""
    merged = passes[:1]
    for each in passes[1:]:
        last = merged[-1]
        if (each.start - last.end) * scale < 0.5 and (last.end - last.start) * scale < 1:
            merged[-1] = last._replace(end=each.end)
        else:
            merged.append(each)
    return merged


def _draw(canvas: Canvas, timed_pass: Timed, x: float, width: float) -> None:
    kind, chunk, micro_batch = timed_pass.of
    style = paint(list(_LABELS).index(kind))
    if width < _NARROW:
        canvas.box(x, canvas.y, width, _ROW, facecolor=style["facecolor"], edgecolor=(INK, 0))
    else:
        tooltip = f"micro-batch {micro_batch}, chunk {chunk}: {_LABELS[kind]}"
        canvas.box(x, canvas.y, width, _ROW, gid=tooltip, **style, linewidth=0.4)

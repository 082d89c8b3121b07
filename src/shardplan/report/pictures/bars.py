"""Bars: where a step's time goes, and the plan beside the baselines."""

from shardplan.render.canvas import LEFT, LINE, RIGHT, Canvas, Picture, text_width
from shardplan.render.frame import Scale
from shardplan.report import plan_tables
from shardplan.result.record import PlanRecord, spelled
from shardplan.units import show_bytes, show_seconds

_BAR = 13
_LEAST_BAR = 0.5  # SVG draws nothing for a width of 0
_TIME_LABELS = {
    "communication": "exposed communication",
    "bubble": "pipeline bubble (idle)",
    "hidden_communication": "hidden communication, behind compute",
}


def time(plan: PlanRecord) -> Picture:
    """Each bar starts where the one above ends, so together they are the step."""
    seconds = dict(plan.seconds_by_kind)
    hidden = seconds.pop("hidden_communication")
    canvas = Canvas(
        f"Where a step's {show_seconds(plan.step_seconds)} goes",
        *[f"The mean over {plan.stages} pipeline stages."] * (plan.stages > 1),
    )
    along, start = Scale(0, max(plan.step_seconds, hidden) or 1, LEFT, RIGHT), 0.0
    for number, (kind, own) in enumerate(seconds.items()):
        if own:
            figures = f"{show_seconds(own)}, {own / plan.step_seconds:.1%}"
            label, paint = _TIME_LABELS.get(kind, spelled(kind)), canvas.paint(number)
            _bar(canvas, label, figures, along(start), along(start + own), fill=paint)
            start += own
    if hidden:
        label, figures = _TIME_LABELS["hidden_communication"], show_seconds(hidden)
        _bar(canvas, label, f"{figures}, adds nothing", LEFT, along(hidden), stroke_dasharray="3 2")
    return canvas.picture()


def baselines(plan: PlanRecord) -> Picture:
    """The quickest first. One that doesn't fit has a hollow bar."""
    rows = list(plan_tables.baselines(plan))
    priced = [row for row in rows if row["step_seconds"] is not None]
    own = {"name": "this plan", "step_seconds": plan.step_seconds, "against_plan": None}
    own |= {"peak_memory_bytes": plan.peak_memory_bytes, "fits": plan.fits}
    canvas = Canvas("Step time beside the usual recipes", "Shorter is quicker.")
    along = Scale(0, max(row["step_seconds"] for row in [own, *priced]) or 1, LEFT, RIGHT)
    for row in [own, *sorted(priced, key=lambda row: row["step_seconds"])]:
        figures, against = show_seconds(row["step_seconds"]), row["against_plan"]
        figures += "" if against is None else f", {against:+.1%}"
        style = {"fill": canvas.paint(row is not own)} if row["fits"] else {}
        end = along(row["step_seconds"])
        _bar(canvas, row["name"], figures, LEFT, end, bold=row is own, **style)
        if not row["fits"]:
            words = f"doesn't fit: needs {show_bytes(row['peak_memory_bytes'])}"
            beside = end < LEFT + text_width(words) + 8
            canvas.text((end if beside else LEFT) + 4, canvas.y - 6 - _BAR / 2, words)
    if left_out := [row for row in rows if row["step_seconds"] is None]:
        names = ", ".join(row["name"] for row in left_out)
        canvas.paragraph(f"{left_out[0]['note'].capitalize()}: {names}.")
    if not rows:
        canvas.paragraph("An estimate prices one recipe. Plan the model to compare it with others.")
    return canvas.picture()


def _bar(
    canvas: Canvas,
    label: str,
    figures: str,
    start: float,
    end: float,
    *,
    bold: bool = False,
    **style: object,
) -> None:
    middle, room = canvas.y + LINE / 2, RIGHT - LEFT - text_width(figures, bold) - 8
    canvas.text(LEFT, middle, label, room=room, bold=bold)
    canvas.text(RIGHT, middle, figures, "end", bold=bold)
    top = canvas.y + LINE + 1
    canvas.box(LEFT, top, RIGHT - LEFT, _BAR, fill="#888", fill_opacity=0.12, stroke="none")
    canvas.box(start, top, max(end - start, _LEAST_BAR), _BAR, f"{label}: {figures}", **style)
    canvas.y = top + _BAR + 6

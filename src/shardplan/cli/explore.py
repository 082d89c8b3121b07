"""`shardplan explain`, `diff` and `sweep`: questions to a saved plan."""

from pathlib import Path
from typing import Annotated

import typer

from shardplan import files
from shardplan.api.plan import Plan
from shardplan.cli import arguments
from shardplan.cli.arguments import option
from shardplan.cli.progress import progress_bar
from shardplan.errors import ShardplanError

_SAVED = "A plan saved with --output."
_NAME = "An operator or a tensor. Default: the whole plan."
_DEVICES = "Counts, like 8,16,32; or fewest, for the fewest that fit."
_BATCH = "Sizes, like 64,128; or largest, for the largest that fits with no micro-batches."
_PRICE = "Of one device for an hour, like 2.5; or for each type, like h100=2.5,a100-80gb=1.3."
_LATENCY = "For a decoding plan, the most time per token, like 50ms. Marks the best row."
_SCALE = "Grow the batch in step with the devices."

PlanArgument = Annotated[Path, typer.Argument(metavar="PLAN", help=_SAVED)]


def explain(
    plan: PlanArgument,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=_NAME)] = None,
) -> None:
    """Say what limits a plan, or why an operator or a tensor is split as it is."""
    opened = Plan.load(plan)
    with files.naming(plan):
        typer.echo(opened.explain(name))


def diff(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help=_SAVED)],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="Another.")],
) -> None:
    """Show what changed between two plans, and what it cost."""
    typer.echo(Plan.load(before).diff(Plan.load(after)))


def sweep(
    plan: PlanArgument,
    memory: Annotated[str | None, option("SIZES", "Limits, like 40GiB,60GiB.")] = None,
    device: Annotated[str | None, option("NAMES", "Presets, like a100-80gb,h100.")] = None,
    devices: Annotated[str | None, option("COUNTS", _DEVICES)] = None,
    batch: Annotated[str | None, option("SIZES", _BATCH)] = None,
    scale_batch: Annotated[bool, option("", _SCALE, "--scale-batch")] = False,
    tokens: Annotated[str | None, option("N", "Add the days that these take, like 15T.")] = None,
    price: Annotated[str | None, option("PRICE", _PRICE)] = None,
    latency: Annotated[str | None, option("TIME", _LATENCY)] = None,
    output: Annotated[Path | None, option("FILE", "Save the rows as CSV.")] = None,
    plot: Annotated[Path | None, option("FILE", "Save a plot as SVG.")] = None,
    csv: Annotated[bool, option("", "Print the rows as CSV, and nothing else.", "--csv")] = False,
) -> None:
    """Plan a saved plan's request again, for each combination of these values."""
    for flag, path in (("--output", output), ("--plot", plot)):
        if path is not None:
            arguments.check_output(path, [plan], flag)
    if output and plot and output.resolve() == plot.resolve():
        raise ShardplanError(f"--output and --plot are both {output}; name two files")
    with progress_bar("Points") as bar:
        rows = Plan.load(plan).sweep(
            memory=memory,
            device=device,
            devices=devices,
            batch=batch,
            scale_batch=scale_batch,
            tokens=tokens,
            price=_prices(price),
            latency=latency,
            progress=bar.counted,
        )
    typer.echo(rows.to_csv() if csv else f"{rows}\n", nl=False)
    if output is not None:
        files.write(output, rows.to_csv().encode())
    if plot is not None:
        rows.plot().save(plot)


def _prices(text: str | None) -> float | dict[str, float] | None:
    if text is None:
        return None
    parts = [each.rpartition("=") for each in text.split(",")] if "=" in text else [("", "", text)]
    try:
        prices = {name.strip(): float(number.strip().lstrip("$")) for name, _, number in parts}
    except ValueError:
        raise ShardplanError(f"--price {text!r} is unclear. {_PRICE}") from None
    return prices if "=" in text else prices[""]

"""`shardplan strategies`."""

from typing import Annotated

import typer

from shardplan.cli import arguments
from shardplan.errors import ShardplanError
from shardplan.operators.registry import operator_info

_RESERVED = {"inputs", "outputs", "dtype", "min_shapes", "max_shapes", "multiple_of"}


def strategies(
    operator: Annotated[str, typer.Argument(metavar="OPERATOR", help="Its type, like MatMul.")],
    shapes: Annotated[
        list[str], typer.Argument(metavar="SHAPE...", help="Each input's shape, like 8192x4096.")
    ],
    cluster: arguments.ClusterOption,
    attr: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An attribute, like transpose_b=true. Repeatable."),
    ] = None,
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="The element type.")] = "bfloat16",
    mesh: Annotated[
        str | None,
        typer.Option(metavar="SIZES", help="Like 2x4. Default: each strategy's own device matrix."),
    ] = None,
    allow_uneven: arguments.UnevenOption = False,
    per_node: arguments.PerNodeOption = None,
    network: arguments.NetworkOption = None,
) -> None:
    """List the ways to split one operator, quickest first."""
    hardware = arguments.parse_cluster(cluster, per_node, network)
    attributes = arguments.parse_assignments(attr, "--attr", "transpose_b=true")
    if reserved := attributes.keys() & _RESERVED:
        raise ShardplanError(f"{min(reserved)} is not an attribute; give shapes, and --dtype")
    inputs = list(map(arguments.parse_shape, shapes))
    info = operator_info(operator, inputs, dtype=dtype, **attributes)
    found = info.strategies(hardware, mesh, allow_uneven=allow_uneven)
    typer.echo(str(found))

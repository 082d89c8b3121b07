"""What `to_jax` runs exactly as it is priced."""

from collections.abc import Sequence

from shardplan.layout.layout import Layout, Shape
from shardplan.layout.shares import is_even, is_tiled
from shardplan.operators.info import OperatorInfo
from shardplan.request.engine import Engine, MeshSizes

# Their equations would exchange other statistics than the priced ones, or have no such collective.
_REDUCED_WHOLE = ("LayerNorm", "ArgMax", "ArgMin", "ReduceProd")
_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AvgPool")


class Jax(Engine):
    """It runs one program on every device, and issues each priced collective itself.

    So its limits are those of JAX's arrays and equations.
    """

    name, title = "jax", "JAX"
    call = "sp.to_jax(plan, function)"
    schedules = decodes = quantizes = offloads = has_reference_model = False
    least_micro_batch = 2  # `jnp.matmul` squeezes a batch of one, so its equations differ
    uneven_shards = "none"  # one program takes shards of one shape
    once_a_step, shares_gathers = (), False

    def runs(
        self, info: OperatorInfo, strategies: Sequence[Layout], mesh_sizes: MeshSizes
    ) -> Sequence[bool]:
        """Some operators have factors that their equations can't split."""
        whole = _whole_factors(info)
        return [whole.isdisjoint(factor for factor, _ in strategy) for strategy in strategies]

    def holds_input(self, shape: Shape, layout: Layout, mesh_sizes: MeshSizes) -> bool:
        """Inputs and the optimiser's state are JAX arrays."""
        return has_spec(shape, layout, mesh_sizes)


ENGINE = Jax()


def has_spec(shape: Shape, layout: Layout, mesh_sizes: Sequence[int]) -> bool:
    """Whether a JAX array can lie so: in one box on each device, all of one shape."""
    return is_even(shape, layout, mesh_sizes) and is_tiled(shape, layout, mesh_sizes)


def _whole_factors(info: OperatorInfo) -> set[int]:
    factors = dict(enumerate(info.rule.factors))
    if info.type in _REDUCED_WHOLE:
        return {number for number, factor in factors.items() if factor.kind == "reduced"}
    if info.type in ("Scatter", "IndexPut"):
        axis = info.require_axis(info.attributes.get("axis", 0))
        indexed = info.rule.inputs[0][axis : axis + len(info.inputs) - 2]
        return {number for dimension in indexed for number in dimension}
    if info.type in _WINDOWED and info.attributes.get("group", 1) > 1:
        return {number for number, factor in factors.items() if factor.name != "batch"}
    prefix = "copies" if info.type == "Tile" else "position" if info.type in _WINDOWED else None
    return {n for n, factor in factors.items() if prefix and factor.name.startswith(prefix)}

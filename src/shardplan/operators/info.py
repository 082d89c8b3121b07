"""The base of every operator: a family declares its factors and work, and the rest is derived."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from shardplan.errors import ShardplanError
from shardplan.hardware.cluster import Cluster, check_cluster
from shardplan.hardware.collectives import CollectiveKind
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.kernels import Amount, Kernel, Matmul, kernel_seconds
from shardplan.hardware.mesh import Mesh, MeshLike, parse_mesh
from shardplan.layout.arrangements import arrangements
from shardplan.layout.layout import Layout, Shape, at_end
from shardplan.layout.resharding import CollectiveCosts
from shardplan.operators.declared import sized_rule
from shardplan.operators.descriptions import SPLITTING
from shardplan.operators.rule import Rule
from shardplan.operators.splits import Splits, every_factor_split, factor_splits_for
from shardplan.operators.strategy import Strategies, Strategy, on_device_matrix, strategy_on
from shardplan.operators.work import Kept, Shard, Usage
from shardplan.render.html import stacked
from shardplan.render.tables import Column, Page, Table
from shardplan.sizes import ranges, without_numpy
from shardplan.units import NS_PER_SECOND

FAMILIES: dict[str, type["OperatorInfo"]] = {}


class BuiltByType(ABCMeta):
    """Calling the abstract base builds the family that its first argument names."""

    build: Callable[..., "OperatorInfo"]  # the registry of families sets it

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        if cls is not OperatorInfo:
            return super().__call__(*arguments, **keywords)
        return BuiltByType.build(*arguments, **keywords)


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, repr=False)
class OperatorInfo(metaclass=BuiltByType):
    """One operator with its shapes. `OperatorInfo(...)` is `shardplan.operator_info(...)`.

    A subclass adds its attributes as fields, and writes `declare`. It needs no decorator. It is
    named after its class, unless it lists its `types`. A `base`, which others share, has no name.
    """

    type: str
    inputs: tuple[Shape, ...]
    dtypes: tuple[str, ...]

    types: ClassVar[Sequence[str]] = ()
    index_inputs: ClassVar[Sequence[int]] = ()  # the inputs that hold integers
    view: ClassVar[bool] = False  # its output is its input's memory, seen another way
    elementwise: ClassVar[bool] = False  # a chain of these is one kernel
    built_in: ClassVar[bool] = True

    def __init_subclass__(cls, base: bool = False) -> None:
        """Declaring a name again replaces a user's operator, as a notebook's cell does."""
        cls.built_in = cls.__module__.startswith("shardplan.")
        types = cls.__dict__.get("types", () if base else cls.__name__)
        types = [types] if isinstance(types, str) else types
        if cls.built_in:  # a user's class may have a decorator, so the registry does this later
            dataclass(frozen=True, repr=False, kw_only=True)(cls)
        else:
            taken = [name for name in FAMILIES if name.lower() in map(str.lower, types)]
            if fixed := [name for name in taken if FAMILIES[name].built_in]:
                raise ShardplanError(f"{fixed[0]} is built in; give your operator another name")
            for name in taken:
                del FAMILIES[name]
        FAMILIES.update(dict.fromkeys(types, cls))

    @abstractmethod
    def declare(self) -> Rule:
        """Check the inputs and state the factors. The output shapes follow from them."""

    def infer_rule(self, text: str, /, whole: Collection[str] = (), **sizes: int) -> Rule:
        """A rule like `m k, k n -> m n`, with its sizes read from the inputs and checked.

        `whole` lists the factors that can't be split, and `sizes` those that no input shows.
        """
        return sized_rule(text, self.inputs, whole, sizes)

    @property
    def linear(self) -> bool:
        """Whether it can take partial sums as all its inputs and leave one."""
        return self.view

    @property
    def centres(self) -> bool:
        """Whether it takes a variance about a mean."""
        return self.type.startswith(("LayerNorm", "BatchNorm", "GroupNorm"))

    @property
    def output_dtypes(self) -> tuple[str, ...]:
        """The element type of each output."""
        return self.dtypes[:1] * len(self.rule.outputs)

    @property
    def differentiable_inputs(self) -> Sequence[int]:
        """The inputs that a gradient can reach."""
        return range(len(self.inputs))

    @property
    def caches(self) -> Sequence[int]:
        """The inputs that stay on the device between the steps of decoding."""
        return ()

    def keeps(self, gradients: frozenset[int]) -> Kept:
        """What the backward pass reads to make these inputs' gradients."""
        return Kept() if self.built_in else Kept(frozenset(range(len(self.inputs))))

    def passes_gradients_on(self, gradients: frozenset[int]) -> bool:
        """Whether these inputs' gradients are the output's own, with nothing to compute."""
        return self.view

    def forward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """By default one pass over the operands."""
        return [] if self.view else [Kernel(shard.total_bytes(), self._contraction(shard, 1))]

    def backward(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """By default one pass over the gradients and what was kept."""
        outputs = sum(shard.output_bytes, start=0.0) * (1 + usage.kept.output)
        inputs = shard.total_bytes(usage.gradients) + shard.total_bytes(usage.kept.inputs)
        matmul = self._contraction(shard, len(usage.gradients & {0, 1}))
        return [] if self.view else [Kernel(outputs + inputs, matmul)]

    def _contraction(self, shard: Shard, count: int) -> Matmul | None:
        """A user's operator is a matmul if its first two inputs share a lost factor."""
        if self.built_in or len(self.inputs) < 2:
            return None
        a, b = map(set, self.rule.places[:2])
        if not (depth := (a & b).difference(*self.rule.places[len(self.inputs) :])):
            return None
        shared, *sizes = map(shard.product, (a & b - depth, a - b, depth, b - a))
        return Matmul(count * shared, sizes[0], sizes[1], sizes[2], self.dtypes[0])

    def exchanges(self, shard: Shard) -> tuple[list[Amount], list[Amount]]:
        """The bytes of each all-reduce over split reduced factors: forward, then backward."""
        return [], []

    def statistic_bytes(self, shard: Shard) -> Amount:
        """What is kept for the backward pass besides operands."""
        return 0.0

    def unfused_bytes(self, shard: Shard) -> Amount:
        """What torch's own kernel keeps besides all that."""
        return 0.0

    def useful_flops(self, usage: Usage) -> float:
        """The arithmetic in matmuls, forward and backward, that utilisation counts."""
        kernels = self.kernels(self.whole, usage)
        return sum(float(np.sum(kernel.matmul.flops)) for kernel in kernels if kernel.matmul)

    def require_inputs(self, *names: str, optional: int = 0) -> tuple[Shape, ...]:
        """Return the inputs' shapes, or refuse any other number of inputs."""
        if not len(names) - optional <= len(self.inputs) <= len(names):
            count = f"{len(names) - optional} to {len(names)}" if optional else len(names)
            noun = "inputs" if len(names) > 1 else "input"
            raise ShardplanError(
                f"{self.type} takes {count} {noun} ({', '.join(names)}), not {len(self.inputs)}"
            )
        return self.inputs

    def require_axis(self, axis: int) -> int:
        """An axis of the first input, counted from the front."""
        rank = len(self.inputs[0])
        if not -rank <= axis < rank:
            raise ShardplanError(f"shape {self.inputs[0]} has no axis {axis}; it has {rank}")
        return axis % rank

    @cached_property
    def rule(self) -> Rule:
        """The factors, printed like `m k, k n -> m n`."""
        return self.declare().with_fixed_starts()

    @cached_property
    def outputs(self) -> tuple[Shape, ...]:
        """The output shapes."""
        return tuple(map(self.rule.shape, self.rule.outputs))

    @property
    def min_outputs(self) -> tuple[Shape, ...]:
        """The output shapes, with dynamic sizes at their minimum."""
        return tuple(at_end(self.rule.shape(each), least=True) for each in self.rule.outputs)

    @property
    def max_outputs(self) -> tuple[Shape, ...]:
        """The output shapes, with dynamic sizes at their maximum."""
        return tuple(at_end(self.rule.shape(each)) for each in self.rule.outputs)

    @property
    def with_ranges(self) -> "OperatorInfo":
        """The same operator, with each size of -1 as the range that it stands for."""
        return self

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The attributes that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self)[3:])
        return {field.name: value for field, value in values if value != field.default}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        attributes = "".join(f", {name}={value}" for name, value in self.attributes.items())
        return f"{self.type}({inputs} -> {outputs}, {self.output_dtypes[0]}{attributes})"

    def _repr_html_(self) -> str | None:
        """Its rule, and what splitting each factor does."""
        columns = [Column("factor", "Factor"), Column("size", "Size", str)]
        rows = [[each.name, each.size, SPLITTING[each.kind]] for each in self.rule.factors]
        return stacked(
            Page([("Operator", [repr(self)]), ("Rule", [repr(self.rule)])], {}),
            Table([*columns, Column("splitting", "Splitting it")], rows),
            "strategies(cluster) lists the ways to split it.",
        )

    def shard(
        self, strategies: Sequence[Layout], mesh_sizes: Sequence[int], *, least: bool = False
    ) -> Shard:
        """One device's part under each strategy, at the largest sizes or the `least`."""
        splits = [strategy.splits(len(self.rule.factors), mesh_sizes) for strategy in strategies]
        return self.shard_by_splits(np.array(splits), least=least)

    def shard_by_splits(self, splits: NDArray[np.intp], *, least: bool = False) -> Shard:
        """The same, given how many ways each strategy splits each factor."""
        widths = [element_bytes(dtype) for dtype in (*self.dtypes, *self.output_dtypes)]
        return Shard(self.rule, widths, splits, least)

    @cached_property
    def whole(self) -> Shard:
        """The unsplit operator."""
        return self.shard([Layout()], ())

    def kept_bytes(self, shard: Shard, usage: Usage) -> Amount:
        """All that it keeps besides operands."""
        return self.statistic_bytes(shard) + (self.unfused_bytes(shard) if usage.unfused else 0.0)

    def kernels(self, shard: Shard, usage: Usage) -> list[Kernel]:
        """Everything that it launches in a step."""
        runs_backward = usage.gradients or usage.kept.inputs  # if only to make a fused value again
        return self.forward(shard, usage) + (self.backward(shard, usage) if runs_backward else [])

    def strategies(
        self, cluster: Cluster, mesh: MeshLike | None = None, *, allow_uneven: bool = False
    ) -> Strategies:
        """Every valid set of splits, each on its own device matrix or on `mesh`, cheapest first."""
        check_cluster(cluster)
        rule = self.rule.uneven if allow_uneven else self.rule
        facts = {"Operator": repr(self), "Rule": repr(self.rule), "Cluster": repr(cluster)}
        if mesh is not None:
            collective_costs = CollectiveCosts(cluster, parse_mesh(mesh, cluster.devices))
            layouts = arrangements(rule.sizes, rule.slots, collective_costs.mesh.sizes)
            priced = (self.priced(collective_costs, each) for each in layouts)
            return Strategies(sorted(priced, key=_cheapest_first), facts)
        every = (self._alone(cluster, s) for s in every_factor_split(rule, cluster.devices))
        by_splits: dict[Splits, Strategy] = {}
        for strategy in sorted(every, key=_cheapest_first):
            by_splits.setdefault(strategy.splits, strategy)
        return Strategies(by_splits.values(), facts)

    def strategy(
        self, cluster: Cluster, splits: Sequence[Sequence[int]], *, allow_uneven: bool = False
    ) -> Strategy:
        """The strategy with these splits, a list for each input, or an error that says why not."""
        check_cluster(cluster)
        rule = self.rule.uneven if allow_uneven else self.rule
        options = factor_splits_for(rule, without_numpy(splits), cluster.devices)
        return min((self._alone(cluster, each) for each in options), key=_cheapest_first)

    def _alone(self, cluster: Cluster, factor_splits: Sequence[int]) -> Strategy:
        matrix, layout = on_device_matrix(self.rule, factor_splits, cluster.devices)
        return self.priced(CollectiveCosts(cluster, Mesh.unnamed(matrix)), layout)

    def priced(self, collective_costs: CollectiveCosts, layout: Layout) -> Strategy:
        """The strategy with this layout of the factors on a mesh."""
        least = None
        if ranges(self.rule.sizes):
            least = sum(self._seconds(collective_costs, layout, least=True)[:2])
        seconds = self._seconds(collective_costs, layout, least=False)
        return strategy_on(self.rule, layout, collective_costs.mesh.sizes, *seconds, least)

    def _seconds(
        self, costs: CollectiveCosts, layout: Layout, least: bool
    ) -> tuple[float, float, float]:
        """Time the forward compute, then finishing the result by all-reduce or reduce-scatter."""
        shard = self.shard([layout], costs.mesh.sizes, least=least)
        kernels = self.forward(shard, Usage())
        compute = sum(np.sum(kernel_seconds(costs.cluster.device, kernel)) for kernel in kernels)
        reduced, summed = (self.rule.axes_on(kind, layout) for kind in ("reduced", "summed"))
        inside_ns = sum(costs.ns("all_reduce", reduced, size) for size in self.exchanges(shard)[0])

        def finishing(kind: CollectiveKind) -> float:
            result_ns = sum(costs.ns(kind, summed, size) for size in shard.output_bytes)
            return float(np.sum(inside_ns + result_ns)) / NS_PER_SECOND

        return float(compute), finishing("all_reduce"), finishing("reduce_scatter")


def _cheapest_first(strategy: Strategy) -> tuple[float, list[int]]:
    """Among equals, the one that splits the outer dimensions: heads, before a head's width."""
    splits = (*strategy.splits, *strategy.output_splits)
    return round(strategy.seconds, 12), [-count for counts in splits for count in counts]

"""The questions that the search asks of an engine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardplan.graph.graph import Graph
from shardplan.hardware.mesh import Mesh
from shardplan.layout.resharding import StepFilter
from shardplan.planner.routes import Leg, Operator, Route, Stop, Trip

if TYPE_CHECKING:
    from shardplan.planner.options import OperatorOptions, RouteOptions


class Target:
    """By itself it stands for no engine, and allows everything."""

    title: ClassVar[str] = "no engine"
    # It runs one operator at a time, under an optimiser that sees each parameter as one tensor.
    eager: ClassVar[bool] = False
    # Its backward pass retraces the forward steps, so only parameters' gradients are finished.
    mirrors: ClassVar[bool] = False
    recomputes: ClassVar[bool] = True
    # It runs a step's whole loop: pipeline stages, ring attention and a loss in chunks.
    schedules: ClassVar[bool] = True
    # It takes micro-batches. If it doesn't schedule, the caller gives it one at a time.
    accumulates: ClassVar[bool] = True
    least_micro_batch: ClassVar[int] = 1  # over all the replicas
    # A parameter's trips that it makes once, however many micro-batches there are.
    once_a_step: ClassVar[tuple[Trip, ...]] = ("reduce", "update")

    def check(self, graph: Graph, devices: int) -> None:
        """Refuse a request that the engine can't run on any mesh."""

    def runs(self, operator: Operator, own: "OperatorOptions", mesh: Mesh) -> Sequence[bool]:
        """For each of an operator's strategies, whether the engine can run it."""
        return [True] * len(own.strategies)

    def rests(self, own: "RouteOptions", stop: Stop, mesh: Mesh) -> Sequence[bool]:
        """For each option of a stop that is a choice of its own, whether the engine can hold it."""
        return [True] * len(own.stops[stop].values)

    def travels(self, own: "RouteOptions", leg: Leg, mesh: Mesh) -> NDArray[np.bool_] | None:
        """Whether the engine makes a leg's trips as priced, earlier by later. None for always."""
        return None

    def steps(self, route: Route, maker: Operator | None, mesh: Mesh) -> StepFilter | None:
        """The single steps that a tensor's paths are made of. None for all of them."""
        return None

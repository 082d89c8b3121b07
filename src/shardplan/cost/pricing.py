"""A step's tables on one mesh: time in nanoseconds, and memory in bytes.

The solver has a *node* for each decision: an operator's strategy, the layout of one *copy* of a
tensor, or a layer's *switch* of recomputation. Operators and tensors that are alike are of one
*kind*, and share tables. A table has an axis for each node that it depends on, any switch last.
Infinity forbids an entry. A stage's time is the sum of the chosen entries, from a table for:

- each operator, whose key is its kind's number, and the `Extra` work that a switch gives it;
- each `Edge` between two copies of a tensor, where a reader's copy is called a `Port`;
- each parameter's update (`source`), and each sum of several readers' gradients (`shared`);
- each tensor's traffic with main memory (`host`), and each matrix that its update takes `whole`;
- each activation that a stage has `sent` or `received`, and each parameter `tied` across stages.

Traffic counts whole, except what `overlap.py` lets hide behind compute.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardplan.cost.engine_masks import runnable_pairs
from shardplan.cost.memory import held_bytes
from shardplan.cost.operator_prices import OperatorPrices, kernel_ns
from shardplan.cost.options import Options
from shardplan.cost.overlap import Overlap
from shardplan.cost.tensor_options import TensorOptions
from shardplan.cost.updates import host_traffic_ns, update_ns, whole_matrix_gather
from shardplan.hardware.device import Device
from shardplan.hardware.kernels import Amount, Kernel
from shardplan.layout.resharding import CollectiveCosts
from shardplan.solver.problem import Table
from shardplan.step.keys import (
    Blocking,
    Boundary,
    CostKey,
    EngineBuffers,
    Extra,
    OnTensor,
    Overlapped,
    Statistics,
    UseKey,
    Workspace,
    is_on_host,
)
from shardplan.step.kinds import Edge, Port, TensorKind
from shardplan.step.lifetimes import Holding, only_in
from shardplan.step.operator_work import kept_bytes, workspace_bytes
from shardplan.step.step import Step
from shardplan.units import NS_PER_SECOND


class Cost(NamedTuple):
    """A table of time, in two parts, so that any schedule can scale it."""

    per_micro_batch_ns: Table
    per_step_ns: Amount = 0.0

    def over(self, passes: float) -> Table:
        """What it adds to a step that lasts as long as `passes` micro-batches."""
        repeated_ns = self.per_micro_batch_ns
        if passes != 1:
            repeated_ns = np.ceil(repeated_ns * passes)
        return np.asarray(repeated_ns + self.per_step_ns)


class Pricing:
    """Makes each table when it is first asked for, at its engine's prices and before any mask."""

    def __init__(self, options: Options) -> None:
        self.options, self.step = options, options.step
        self._collective_costs = options.collective_costs
        self._device = options.collective_costs.cluster.device
        self._stages = options.collective_costs.cluster.devices // options.mesh.devices
        self._costs: dict[CostKey, Cost] = {}
        self._uses: dict[UseKey, Table] = {}
        self.entries = 0  # in the tables of time made so far

    @cached_property
    def operators(self) -> list[OperatorPrices]:
        """By kind."""
        pairs = zip(self.step.kinds.operators, self.options.operators, strict=True)
        prices = self._collective_costs.ns_by_mask, self._device, self.step.profile
        return [OperatorPrices(operator, options.shards, *prices) for operator, options in pairs]

    @cached_property
    def _overlap(self) -> Overlap:
        costs = self._collective_costs
        return Overlap(self.step, costs.cluster, costs.mesh.devices, costs.least)

    def cost(self, key: CostKey) -> Cost:
        """A table of time."""
        if key not in self._costs:
            self._costs[key] = self._cost(key)
            self.entries += self._costs[key].per_micro_batch_ns.size
        return self._costs[key]

    def use(self, key: UseKey) -> Table:
        """A table of a device's memory."""
        size = self._size(key)
        return np.zeros_like(size) if is_on_host(key) else size

    def host_use(self, key: UseKey) -> Table:
        """A table of one device's part of main memory."""
        size = self._size(key)
        return size if is_on_host(key) else np.zeros_like(size)

    def _size(self, key: UseKey) -> Table:
        if key not in self._uses:
            self._uses[key] = self._held(key) if isinstance(key, OnTensor) else self._own(key)
        return self._uses[key]

    def _held(self, key: OnTensor[Holding]) -> Table:
        if not (shares := key.part.shares):
            return held_bytes(self.options, self.options.tensors[key.tensor], key.part)
        # Holdings that differ only in their kind and shares have one size.
        whole = self._size(OnTensor(key.tensor, key.part._replace(kind="weights", shares=())))
        return np.asarray(np.ceil(whole[..., None] * shares))

    def _own(self, key: Statistics | Workspace | EngineBuffers) -> Table:
        """What an operator or the engine holds, besides any tensor."""
        step = self.step
        number = step.kinds.of_operator[-1] if isinstance(key, EngineBuffers) else key.operator
        operator, options = step.kinds.operators[number], self.options.operators[number].shards
        if isinstance(key, Statistics):
            whole = np.asarray(kept_bytes(operator, options.shard, step.profile))
            return np.ceil(whole[..., None] * key.shares) if key.shares else whole
        if isinstance(key, Workspace):
            backward = key.when == "backward"
            size = workspace_bytes(operator, options.shard, step.profile, backward=backward)
        else:
            buffers = step.engine.buffers(step.graph, step.storages, self.options.mesh.devices)
            size = getattr(buffers, key.when)
        return np.asarray(np.ceil(size * np.ones(len(options.turns))))

    def _cost(self, key: CostKey) -> Cost:
        if isinstance(key, int):
            return Cost(self.operators[key].total_ns(), self._training_loop_ns(key))
        if isinstance(key, Extra):
            return Cost(self.operators[key.operator].extra_ns())
        tensor = self.options.tensors[key.tensor]
        if isinstance(key.part, Edge):
            return self._edge_cost(key.tensor, key.part)
        if isinstance(key.part, Blocking):
            return self._edge_cost(key.tensor, key.part.edge, may_overlap=False)
        if isinstance(key.part, Overlapped):
            return Cost(self._overlap.between_chunks(self._boundary_cost(tensor, key.part.side)[0]))
        if key.part in ("sent", "received"):
            return self._boundary_cost(tensor, key.part)
        if key.part == "tied":
            return self._tied_cost(tensor)
        if key.part == "shared":
            size = tensor.gradient_bytes("shared")
            return Cost(sum_of_gradients_ns(self._device, tensor.kind, size))
        if key.part == "host":
            return Cost(*host_traffic_ns(self.options, tensor))
        if key.part == "whole":
            ns = whole_matrix_gather(self.options, tensor).ns
            return Cost(np.zeros_like(ns), ns)
        return Cost(*update_ns(self.options, tensor))

    def _edge_cost(self, kind: int, edge: Edge, may_overlap: bool = True) -> Cost:
        """The redistributions between two copies of a kind of tensor."""
        tensor = self.options.tensors[kind]
        if tensor.kind.stays:  # it can't move, like a cache, so both ends must agree
            is_same_layout = tensor.numbers(edge.earlier)[:, None] == tensor.numbers(edge.later)
            return Cost(np.where(is_same_layout, 0.0, np.inf))
        times = {name: each.ns() for name, each in tensor.redistributions(edge).items()}
        sizes = len(tensor.numbers(edge.earlier)), len(tensor.numbers(edge.later))
        rerun_ns: Amount = 0.0
        if edge.reruns:  # the tables get an axis for the switch's modes, which comes first for now
            modes = np.reshape(only_in(self.step.modes_that_repeat(tensor.kind, edge)), (-1, 1, 1))
            rerun_ns = np.where(modes, times["forward"], 0.0)
        if "forward" in times and self.step.forward_passes > 1:
            times["forward"] = times["forward"] * self.step.forward_passes
        once_ns: Amount = 0.0
        if tensor.kind.storage:
            reader_ns = None
            if isinstance(edge.later, Port):
                reader = self.operators[edge.later.operator]
                reader_ns = reader.forward_ns, reader.compute_ns
            repeated_ns, once_ns = self._overlap.of_parameter(
                kind, edge, times, rerun_ns, reader_ns
            )
        else:
            repeated_ns = np.asarray(sum(times.values(), rerun_ns))
            if may_overlap and self.step.profile.tp_overlap:
                changes_size = tensor.elements(edge.earlier)[:, None] != tensor.elements(edge.later)
                repeated_ns = self._overlap.of_activation(kind, [edge], repeated_ns, changes_size)
        if (is_runnable := runnable_pairs(self.step.engine, tensor, edge)) is not None:
            repeated_ns = np.where(is_runnable, repeated_ns, np.inf)
        repeated_ns = np.broadcast_to(repeated_ns, np.shape(rerun_ns)[:1] + sizes)
        if not edge.reruns:
            return Cost(repeated_ns, once_ns)
        if np.ndim(once_ns):
            once_ns = np.broadcast_to(once_ns, repeated_ns.shape).transpose(1, 2, 0)
        return Cost(repeated_ns.transpose(1, 2, 0), once_ns)

    def _boundary_cost(self, tensor: TensorOptions, side: Boundary) -> Cost:
        """An activation crosses between two stages in the layout that is cheapest for this side."""
        crossing_ns = boundary_ns(tensor, self._collective_costs, side).min(axis=1)
        return Cost(crossing_ns + handover_ns(self.step, tensor.kind, side))

    def _tied_cost(self, parameter: TensorOptions) -> Cost:
        """Two stages that share a parameter all-reduce its gradient once a step.

        Only those two wait for it, and a schedule's formula gives two stages less than full weight.
        Under 1F1B, with p stages and m micro-batches, it counts (m + 1) / (m + p - 1) of what they
        do once a step, and m + 1 times what they do for each micro-batch. The part charged to each
        micro-batch is the one that makes the two add up to the whole.
        """
        count, stages = self.step.micro_batches, self._stages
        size = parameter.gradient_bytes("source")
        total_ns = self._collective_costs.between_stages("all_reduce", size)
        per_micro_batch_ns = np.floor(total_ns * (stages - 2) / ((stages - 1) * (count + 1)))
        return Cost(per_micro_batch_ns, total_ns - count * per_micro_batch_ns)

    def _training_loop_ns(self, kind: int) -> int:
        """The training loop's own time falls to the caller, who takes the outputs."""
        if not self.step.kinds.operators[kind].ends_graph:
            return 0
        seconds = self.step.profile.loop_seconds / len(self.step.graph.outputs)
        return math.ceil(seconds * NS_PER_SECOND)


def sum_of_gradients_ns(device: Device, tensor: TensorKind, shard_bytes: Table) -> Table:
    """One kernel reads each reader's gradient, and writes their sum."""
    terms = sum(reader.gradient for reader in tensor.readers)
    return kernel_ns(device, Kernel((terms + 1) * shard_bytes), float(terms > 1))


def handover_ns(step: Step, tensor: TensorKind, side: Boundary) -> int:
    """A stage drains its queue whenever it waits for a value, or for a gradient."""
    waits = side == "received" or tensor.gradient
    return math.ceil(step.profile.handover_seconds * NS_PER_SECOND) if waits else 0


def boundary_ns(tensor: TensorOptions, collective_costs: CollectiveCosts, side: Boundary) -> Table:
    """By the producer's strategy, and by the layout in which an activation crosses between stages.

    Each side pays for the shards that it receives, and for reaching its own layout from theirs.
    """
    values, has_gradient = tensor.values, tensor.kind.gradient
    produced = tensor.numbers("source")[:, None]
    finished = tensor.numbers("source", gradient=True)[:, None]  # with no partial sum
    crossing = tensor.crossing[None]
    receiving_ns = collective_costs.between_stages("permute", values.shard_bytes[crossing])
    if side == "sent":
        backward_ns = (
            receiving_ns + tensor.gradients.ns(crossing, finished) if has_gradient else 0.0
        )
        return values.ns(produced, crossing) + backward_ns
    backward_ns = tensor.gradients.ns(finished, crossing) if has_gradient else 0.0
    return receiving_ns + values.ns(crossing, finished) + backward_ns

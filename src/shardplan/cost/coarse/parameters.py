"""The least that a parameter adds to each strategy of its reader, however it is stored."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.cost.coarse.meshes import (
    IDLE,
    PARAMETER_DIGITS,
    SPLIT,
    SUMMED,
    Meshes,
    Sent,
    Times,
    digits_of,
    mask_of,
    number_of,
)
from shardplan.cost.coarse.strategies import Merged
from shardplan.cost.coarse.trees import Parameter
from shardplan.cost.memory import dense_sum_bytes
from shardplan.cost.overlap import Overlap
from shardplan.cost.tensor_options import sent_gradient_bytes, sent_value_bytes
from shardplan.cost.updates import memory_passes_ns
from shardplan.solver.problem import Indices, Table
from shardplan.step.kinds import Edge, RedistributionKind
from shardplan.step.lifetimes import only_in
from shardplan.step.step import Step


class Objective(NamedTuple):
    """What is minimised: a micro-batch's time, plus these multiples of two other figures."""

    per_step: float  # the time that is spent once a step
    ns_per_byte: float = 0.0  # the memory beyond an even share
    zero: int | None = None  # and the ZeRO stage, if it is fixed


class _Stored(NamedTuple):
    """Digits, by mesh axis and way to store it, with a last axis for the reader's strategy."""

    weights: Indices
    gradient: Indices
    state: Indices


@cache
def _ways_to_store(axes: int, is_trained: bool) -> _Stored:
    """The state is split wherever the weights are, and the gradient lies as one of them."""
    parts = digits_of(axes, 3)  # how many of the two each axis splits
    weights, state = np.where(parts > 1, SPLIT, IDLE), np.where(parts > 0, SPLIT, IDLE)
    differ = (weights != state).any(axis=0)
    ways = [np.stack([weights] * 3)[..., ~differ]]
    if is_trained:
        ways += [np.stack([weights, each, state])[..., differ] for each in (weights, state)]
    return _Stored(*np.concatenate(ways, axis=-1)[..., np.newaxis])


class ParameterSums:
    """`reader` has the strategies of its reader, as far as this parameter tells them apart."""

    def __init__(
        self, step: Step, parameter: Parameter, reader: Merged, meshes: Meshes, overlap: Overlap
    ) -> None:
        self._step, self._parameter, self._meshes = step, parameter, meshes
        self._tensor = tensor = step.kinds.tensors[parameter.kind]
        self._stored = _ways_to_store(meshes.axes, tensor.gradient)
        self._read = reader.values[parameter.operand.position][:, np.newaxis]
        self._gradient = reader.gradients[parameter.operand.position][:, np.newaxis]
        self._is_readable = np.isfinite(reader.ns)
        (edge,) = tensor.edges_to[tensor.readers[0]]
        self._repeated_ns, self._once_ns = self._traffic_ns(edge, reader, overlap)
        self._adding_ns, self._updating_ns, self._extra_bytes = self._upkeep()

    def least_ns(self, objectives: Sequence[Objective]) -> Times:
        """By the reader's strategy, objective, mode of recomputation and mesh."""
        least, totals = [], {}
        for per_step, ns_per_byte, zero in objectives:
            if per_step not in totals:
                totals[per_step] = self._repeated_ns + per_step * self._once_ns
            own_ns = self._adding_ns + per_step * self._updating_ns
            own_ns = (own_ns + ns_per_byte * self._extra_bytes).astype(np.float32)
            if zero is not None:
                own_ns = np.where(self._is_at(zero)[..., np.newaxis], own_ns, np.inf)
            least.append((totals[per_step] + own_ns).min(axis=1))
        return np.stack(least).transpose(2, 0, 1, 3)

    def least_extra_bytes(self, objectives: Sequence[Objective]) -> Table:
        """By objective and mesh. Only a fixed ZeRO stage keeps a parameter from an even share."""
        least = np.zeros((len(objectives), self._meshes.count))
        for row, (*_, zero) in zip(least, objectives, strict=True):
            if zero is not None:
                is_possible = self._is_at(zero)[..., np.newaxis] & self._is_readable
                row[:] = np.where(is_possible, self._extra_bytes, np.inf).min(axis=(0, 1))
        return np.where(np.isinf(least), 0.0, least)

    def _is_at(self, zero: int) -> NDArray[np.bool_]:
        """By way to store it and strategy, as `cost/allowed.py` defines a ZeRO stage."""
        tensor, (stages, are_read_as_stored, split_axes) = self._tensor, self._stages
        has_parts_to_shard = (tensor.gradient or zero == 3) and max(tensor.shape, default=1) > 1
        off_stage = mask_of(stages != (zero if has_parts_to_shard else 0))
        return np.asarray(are_read_as_stored & (off_stage & ~split_axes == 0))

    @cached_property
    def _stages(self) -> tuple[Indices, NDArray[np.bool_], Indices]:
        """How many parts each axis splits, whether the reader's axes split all, and those axes."""
        stages, split_axes = (np.array(self._stored) == SPLIT).sum(0), mask_of(self._read == SPLIT)
        return stages, mask_of(stages < 3) & split_axes == 0, split_axes

    def _traffic_ns(self, edge: Edge, reader: Merged, overlap: Overlap) -> tuple[Table, Table]:
        """For each micro-batch, and once a step: by mode, way to store it, strategy and mesh."""
        step, tensor = self._step, self._tensor
        times = {name: self._redistribution_ns(name) for name in step.redistributions(tensor, edge)}
        modes = np.array(only_in(step.modes_that_repeat(tensor, edge)), dtype=np.float32)
        rerun_ns = np.multiply.outer(modes if edge.reruns else modes[:1], times["forward"])
        times["forward"] = times["forward"] * step.forward_passes
        repeated_ns, once_ns = overlap.of_parameter(
            self._parameter.kind, edge, times, rerun_ns, reader.most_compute_ns
        )
        return repeated_ns, np.asarray(once_ns)

    def _redistribution_ns(self, name: RedistributionKind) -> Table:
        """Between the same layouts as in `cost/tensor_options.py`."""
        step, tensor, (weights, buffer, state) = self._step, self._tensor, self._stored
        assert tensor.storage

        def between(source: Indices, target: Indices, element_bytes: float) -> Table:
            size = math.prod(tensor.shape) * element_bytes
            sent = Sent(size, PARAMETER_DIGITS, step.pools.bucket_bytes)
            ends = number_of(source, PARAMETER_DIGITS), number_of(target, PARAMETER_DIGITS)
            return np.asarray(self._meshes.path_ns(sent, *ends))

        if name in ("forward", "again"):
            return between(weights, self._read, sent_value_bytes(step, tensor))
        if name == "update":
            return between(state, weights, tensor.storage.weight_bytes)
        size = sent_gradient_bytes(step, tensor)
        if name == "gradient" and step.engine.mirrors_forward:
            summed_ns = between(np.where(state == IDLE, SUMMED, state), state, size)
            return between(weights, self._read, size) + between(state, weights, size) + summed_ns
        if not step.reduces_once:
            return between(self._gradient, state, size)
        waiting = np.where((buffer == IDLE) & (self._gradient == SUMMED), SUMMED, buffer)
        if name == "reduce":
            return between(waiting, state, size)
        return between(self._gradient, waiting, size)

    def _upkeep(self) -> tuple[Table, Table, Table]:
        """By way to store it and mesh: adding up gradients, the update, and the extra bytes."""
        step, meshes, parameter, tensor = self._step, self._meshes, self._parameter, self._tensor
        weights, buffer, state = (1 / meshes.ways[mask_of(part == SPLIT)] for part in self._stored)
        even, elements = 1 / meshes.devices, math.prod(tensor.shape)
        extra_bytes = parameter.weight_bytes * (weights - even)
        if not (tensor.gradient and tensor.storage):
            return 0 * weights, 0 * weights, extra_bytes
        summed_bytes = dense_sum_bytes(step, tensor.storage, elements * state, elements * buffer)
        # Of what the gradient takes, all that isn't its sum lies as the state does.
        in_buffer = dense_sum_bytes(step, tensor.storage, 0 * state, elements + 0 * buffer)
        in_buffer = np.minimum(in_buffer, parameter.gradient_bytes)
        in_state = parameter.state_bytes + parameter.gradient_bytes - in_buffer
        extra_bytes = extra_bytes + in_buffer * (buffer - even) + in_state * (state - even)
        sizes = elements * state, elements * state
        passes_ns = memory_passes_ns(step, meshes.cluster, tensor.storage, sizes, summed_bytes)
        return *passes_ns, extra_bytes

"""How much of a tensor's traffic is left, once its engine has run it beside compute.

Traffic that takes `T`, beside compute that takes `C`, adds `max(s T, T - C)` to the step. The share
`s` is what it takes from the compute's cores and memory bandwidth.

A parameter's traffic is known in advance. In each pass it hides behind the parameter's share of
that pass (`step/pools.py`), but for one bucket: the first that is gathered, or the last reduced.

An activation's traffic blocks, unless `--tp-overlap` is on. The engine then cuts the gather before
a column-parallel matmul, or the reduce-scatter after a row-parallel one, into pieces that travel
while the matmul works on others. It also sends one micro-batch's tokens to and from the experts
while another's layer computes. The same holds for their gradients.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardplan.cost.operator_prices import exposed_ns, floors_ns
from shardplan.cost.recipes import factors_with
from shardplan.graph.slots import INNER_ROLES
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.collectives import CollectiveKind
from shardplan.hardware.kernels import Amount
from shardplan.operators.families.contraction import Contraction
from shardplan.solver.problem import Table
from shardplan.step.kinds import Edge, OperatorKind, Port, RedistributionKind
from shardplan.step.lifetimes import only_in
from shardplan.step.step import Step

# Positions in `Contraction.matmul_factors`.
_DEPTH, _COLUMNS = 2, 3
# A trained matmul runs three kernels. Each hides one redistribution: the forward one, a second
# gather, or the gradient's.
_KERNELS = 3
# A layer sends its tokens to the experts and back, in each of the two passes.
_TRIPS_TO_EXPERTS = 4
# A parameter's new values spread as the next step starts.
_IN_FORWARD_PASS = ("forward", "update")


class Overlap:
    """Each method gives nanoseconds that the step waits, for traffic that is given whole.

    `devices` are one stage's. With `least`, dynamic sizes are at their minimum.
    """

    def __init__(self, step: Step, cluster: Cluster, devices: int, least: bool = False) -> None:
        self._step, self._cluster, self._devices, self._least = step, cluster, devices, least
        self._profile = step.profile
        self._exposed_share = self._profile.exposed_on(cluster.device)

    def of_parameter(
        self,
        kind: int,
        edge: Edge,
        times: Mapping[RedistributionKind, Table],
        rerun_ns: Amount,
        reader_ns: tuple[Table, Table] | None,
    ) -> tuple[Table, Amount]:
        """Along its first edge: in each micro-batch, and what the once-a-step part adds.

        `times` are by the way to store it, and then by the later copy's option. `rerun_ns` is what
        recomputation adds to the backward pass's traffic, with the mode before those axes. If the
        edge ends at a reader, `reader_ns` has that one's forward kernels and all its kernels.
        """
        first_share = min(1.0, self._cluster.devices // self._devices / self._step.pools.buckets)
        hides = self._profile.dp_overlap and edge.earlier == "source"

        def waiting_ns(traffic_ns: Amount, compute_ns: Amount) -> Table:
            whole_ns = np.asarray(traffic_ns, dtype)
            if not hides:
                return whole_ns
            beside_ns = np.asarray(compute_ns, dtype)
            return exposed_ns(whole_ns, beside_ns, self._exposed_share, first_share)

        dtype = np.result_type(*times.values())
        usual_ns, once_ns = np.zeros(2, dtype)
        beside_ns = self._compute_beside_parameter(kind, edge, reader_ns) if hides else (0.0, 0.0)
        for is_forward, compute_ns in zip((True, False), beside_ns, strict=True):
            in_pass = [name for name in times if (name in _IN_FORWARD_PASS) == is_forward]
            once = [name for name in in_pass if name in self._step.engine.once_a_step]
            repeated = (times[name] for name in in_pass if name not in once)
            repeated_ns = sum(repeated, start=0.0 if is_forward else rerun_ns)
            in_pass_ns = waiting_ns(repeated_ns, compute_ns)
            usual_ns = usual_ns + in_pass_ns
            if once:  # it joins the first micro-batch's forward pass, or the last's backward pass
                all_ns = waiting_ns(sum(map(times.__getitem__, once), repeated_ns), compute_ns)
                once_ns = once_ns + all_ns - np.where(np.isinf(in_pass_ns), 0.0, in_pass_ns)
        return usual_ns, once_ns

    def of_activation(
        self,
        kind: int,
        edges: Sequence[Edge],
        traffic_ns: Table,
        changes_size: NDArray[np.bool_] | bool = True,
    ) -> Table:
        """Along some of its edges. An all-reduce leaves its size, and has no pieces to overlap."""
        compute_ns: Amount
        names = [name for edge in edges for name in edge.redistributions]
        if matmuls := _overlapped_matmuls(self._step, kind):
            floors = float(sum(self._floors_ns[:, port.operator].sum() for port in matmuls))
            compute_ns = np.where(changes_size, floors * len(names) / _KERNELS, 0.0)
        elif _overlaps_experts(self._step, kind):
            compute_ns = self._layer_ns * (len(names) - names.count("again")) / _TRIPS_TO_EXPERTS
        else:
            return traffic_ns
        return exposed_ns(traffic_ns, compute_ns, self._exposed_share)

    def least_share(self, kind: int) -> float:
        """Of any of an activation's traffic, what never hides."""
        hides = _overlapped_matmuls(self._step, kind) or _overlaps_experts(self._step, kind)
        return self._exposed_share if hides else 1.0

    def between_chunks(self, crossing_ns: Table) -> Table:
        """For a transfer between interleaved stages. A chunk has two, and at least one layer."""
        return exposed_ns(crossing_ns, self._layer_ns / 2, self._exposed_share)

    @cached_property
    def _floors_ns(self) -> Table:
        """By pass and kind of operator: the time that no strategy beats."""
        where = self._step, self._cluster.device, self._devices, self._least
        forward = np.array(floors_ns(*where, forward=True))
        return np.array([forward, floors_ns(*where) - forward])

    @cached_property
    def _layer_ns(self) -> float:
        total_ns = self._floors_ns[:, self._step.kinds.of_operator].sum()
        return float(total_ns) / len(self._step.blocks)

    @cached_property
    def _reruns(self) -> Table:
        """By kind of operator and mode of recomputation: 1 if it runs again."""
        return np.array([only_in(each.reruns) for each in self._step.kinds.operators], dtype=float)

    def _compute_beside_parameter(
        self, kind: int, edge: Edge, reader_ns: tuple[Table, Table] | None
    ) -> tuple[Amount, Amount]:
        """In each pass: by any mode of recomputation, and by any reader's strategy.

        The pool counts each operator at its floor. What a strategy takes beyond that is known only
        at the operator itself, so it serves the operator's own parameters.
        """
        step, floors = self._step, self._floors_ns
        forward_ns, backward_ns = floors @ step.pools.shares[kind]
        rerun_ns = (floors[0] * step.pools.shares[kind] @ self._reruns)[:, np.newaxis]
        if reader_ns and isinstance(edge.later, Port):
            at, (readers_forward_ns, readers_ns) = edge.later.operator, reader_ns
            share = np.prod(step.kinds.tensors[kind].shape, dtype=float)
            share /= step.kinds.operators[at].parameter_elements
            beyond_ns = share * (readers_forward_ns - floors[0, at])
            forward_ns += beyond_ns
            backward_ns += share * (readers_ns - floors[:, at].sum()) - beyond_ns
            rerun_ns = rerun_ns + np.outer(self._reruns[at], beyond_ns)
        forward_ns, backward_ns = np.maximum(0, forward_ns), np.maximum(0, backward_ns)
        if not edge.reruns:
            return forward_ns, backward_ns
        by_mode = np.maximum(0, rerun_ns).reshape(len(rerun_ns), 1, *np.shape(backward_ns) or [1])
        return forward_ns, backward_ns + by_mode


def may_hide(step: Step, name: str, collective: CollectiveKind, virtual_stages: int | None) -> bool:
    """Whether a tensor's collective overlaps compute. `virtual_stages` is a pipeline's."""
    kind = step.kinds.of_tensor[name]
    if step.kinds.tensors[kind].storage:
        return step.profile.dp_overlap and step.pools.buckets > 1
    is_overlapped = _overlaps_experts(step, kind) and virtual_stages != 1
    return is_overlapped or (collective != "all_reduce" and bool(_overlapped_matmuls(step, kind)))


def _overlaps_experts(step: Step, kind: int) -> bool:
    """Whether a kind of tensor goes to or from the experts beside another micro-batch's work."""
    may_overlap = step.profile.tp_overlap and step.micro_batches > 1
    return may_overlap and step.routing(step.kinds.tensors[kind]) is not None


def _overlapped_matmuls(step: Step, kind: int) -> Sequence[Port]:
    """The row-parallel one that makes a tensor, or the column-parallel ones that alone read it."""
    operators, tensor = step.kinds.operators, step.kinds.tensors[kind]
    if not step.profile.tp_overlap:
        return ()
    if tensor.producer and _splits(operators[tensor.producer.operator], _DEPTH):
        return [tensor.producer]
    is_all_read_so = all(_splits(operators[port.operator], _COLUMNS) for port in tensor.readers)
    return tensor.readers if is_all_read_so else ()


def _splits(operator: OperatorKind, dimension: int) -> bool:
    """Whether tensor parallelism splits this dimension of a dense layer's matmul."""
    info = operator.info
    if not (isinstance(info, Contraction) and operator.parameter_elements):
        return False
    inner = {factor for role in INNER_ROLES for factor in factors_with(operator, role)}
    is_plain = {"expert", "vocabulary"}.isdisjoint(operator.roles)  # engines leave the head out too
    return is_plain and not inner.isdisjoint(info.matmul_factors()[dimension])

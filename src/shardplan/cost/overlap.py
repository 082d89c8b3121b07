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

from shardplan.cost.operator_prices import OperatorPrices, exposed_ns, least_ns
from shardplan.cost.options import Options
from shardplan.cost.recipes import factors_with
from shardplan.graph.slots import INNER_ROLES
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
    """Each method gives nanoseconds that the step waits, for traffic that is given whole."""

    def __init__(self, options: Options, prices: Sequence[OperatorPrices]) -> None:
        self._options, self._prices, self._step = options, prices, options.step
        self._profile = options.step.profile
        self._exposed_share = self._profile.exposed_on(options.collective_costs.cluster.device)

    def of_parameter(
        self,
        kind: int,
        edge: Edge,
        times: Mapping[RedistributionKind, Table],
        rerun_ns: Amount,
    ) -> tuple[Table, Amount]:
        """Along its first edge: in each micro-batch, and what the once-a-step part adds.

        `rerun_ns` is what recomputation adds to the backward pass's traffic.
        """
        stages = self._options.collective_costs.cluster.devices // self._options.mesh.devices
        first_share = min(1.0, stages / self._step.pools.buckets)
        hides = self._profile.dp_overlap and edge.earlier == "source"

        def waiting_ns(traffic_ns: Amount, compute_ns: Amount) -> Table:
            if not hides:
                return np.asarray(traffic_ns)
            return exposed_ns(traffic_ns, compute_ns, self._exposed_share, first_share)

        usual_ns, once_ns = np.zeros(()), np.zeros(())
        for is_forward in (True, False):
            in_pass = [name for name in times if (name in _IN_FORWARD_PASS) == is_forward]
            once = [name for name in in_pass if name in self._step.engine.once_a_step]
            repeated = (times[name] for name in in_pass if name not in once)
            repeated_ns = sum(repeated, start=0.0 if is_forward else rerun_ns)
            compute_ns = self._compute_beside_parameter(kind, edge, is_forward) if hides else 0.0
            in_pass_ns = waiting_ns(repeated_ns, compute_ns)
            usual_ns = usual_ns + in_pass_ns
            if once:  # it joins the first micro-batch's forward pass, or the last's backward pass
                all_ns = waiting_ns(sum(map(times.__getitem__, once), repeated_ns), compute_ns)
                once_ns = once_ns + all_ns - np.where(np.isinf(in_pass_ns), 0.0, in_pass_ns)
        return usual_ns, once_ns

    def of_activation(self, kind: int, edge: Edge, traffic_ns: Table) -> Table:
        """Along any of its edges."""
        compute_ns: Amount
        if matmuls := _overlapped_matmuls(self._step, kind):
            floors = sum(self._floors_ns[:, port.operator].sum() for port in matmuls)
            # An all-reduce has no pieces to overlap. It leaves the size as it was.
            tensor = self._options.tensors[kind]
            changes_size = tensor.elements(edge.earlier)[:, None] != tensor.elements(edge.later)
            compute_ns = floors * len(edge.redistributions) / _KERNELS * changes_size
            compute_ns = compute_ns[..., None] if edge.reruns else compute_ns
        elif _overlaps_experts(self._step, kind):
            trips = sum(name != "again" for name in edge.redistributions)
            compute_ns = self._layer_ns * trips / _TRIPS_TO_EXPERTS
        else:
            return traffic_ns
        return exposed_ns(traffic_ns, compute_ns, self._exposed_share)

    def between_chunks(self, crossing_ns: Table) -> Table:
        """For a transfer between interleaved stages. A chunk has two, and at least one layer."""
        return exposed_ns(crossing_ns, self._layer_ns / 2, self._exposed_share)

    @cached_property
    def _floors_ns(self) -> Table:
        """By pass and kind of operator: the time that no strategy beats."""
        costs, devices = self._options.collective_costs, self._options.mesh.devices
        where = self._profile, costs.cluster.device, devices, costs.least
        operators = self._step.kinds.operators
        forward = np.array([least_ns(each, *where, forward=True) for each in operators])
        return np.array([forward, [least_ns(each, *where) for each in operators] - forward])

    @cached_property
    def _layer_ns(self) -> float:
        total_ns = self._floors_ns[:, self._step.kinds.of_operator].sum()
        return float(total_ns) / len(self._step.blocks)

    @cached_property
    def _reruns(self) -> Table:
        """By kind of operator and mode of recomputation: 1 if it runs again."""
        return np.array([only_in(each.reruns) for each in self._step.kinds.operators], dtype=float)

    def _compute_beside_parameter(self, kind: int, edge: Edge, is_forward: bool) -> Amount:
        """By its reader's strategy, if the edge ends at one, and by any mode of recomputation.

        The pool counts each operator at its floor. What a strategy takes beyond that is known only
        at the operator itself, so it serves the operator's own parameters.
        """
        step, floors_ns = self._step, self._floors_ns
        forward_ns, backward_ns = floors_ns @ step.pools.shares[kind]
        rerun_ns = floors_ns[0] * step.pools.shares[kind] @ self._reruns
        if isinstance(edge.later, Port):
            at, reader = edge.later.operator, self._prices[edge.later.operator]
            share = np.prod(step.kinds.tensors[kind].shape, dtype=float)
            share /= step.kinds.operators[at].parameter_elements
            beyond_ns = share * (reader.forward_ns - floors_ns[0, at])
            forward_ns += beyond_ns
            backward_ns += share * (reader.compute_ns - floors_ns[:, at].sum()) - beyond_ns
            rerun_ns = rerun_ns + np.outer(beyond_ns, self._reruns[at])
        compute_ns: Table = np.maximum(0, forward_ns if is_forward else backward_ns)
        if not edge.reruns:
            return compute_ns
        return np.asarray(compute_ns[..., None] + (0 if is_forward else np.maximum(0, rerun_ns)))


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

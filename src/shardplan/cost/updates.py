"""The time of a parameter's update, and of any traffic between a device and main memory.

No transfer to or from main memory is taken to overlap compute.
"""

import math

import numpy as np

from shardplan.cost.memory import looked_up_elements, summed_gradient_bytes, waits_unreduced
from shardplan.cost.operator_prices import Exchange, kernel_ns
from shardplan.cost.options import Options
from shardplan.cost.tensor_options import TensorOptions
from shardplan.graph.recomputation import FULL
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.hosts import host_seconds, transfer_seconds
from shardplan.hardware.kernels import Amount, Kernel, Matmul
from shardplan.request.precision import Storage
from shardplan.solver.problem import Table
from shardplan.step.lifetimes import only_in
from shardplan.step.step import Step
from shardplan.units import NS_PER_SECOND

# Muon's rounds of Newton and Schulz's iteration, in bfloat16 (Jordan et al., 2024).
_MUON_ROUNDS, _MUON_DTYPE = 5, "bfloat16"


def _ns(seconds: Amount) -> Table:
    return np.asarray(np.ceil(seconds * NS_PER_SECOND))


def update_ns(options: Options, parameter: TensorOptions) -> tuple[Table, Table]:
    """Each micro-batch's adding of its gradient to the sum, and the optimiser's own work."""
    storage = parameter.kind.storage
    assert storage
    state_elements = gradient_elements = parameter.elements("source", gradient=True)
    if parameter.kind.looked_up:
        gradient_elements = looked_up_elements(options, parameter)
    adding_ns, updating_ns = memory_passes_ns(
        options.step,
        options.collective_costs.cluster,
        storage,
        (state_elements, gradient_elements),
        summed_gradient_bytes(options, parameter, storage),
    )
    whole_ns = _orthogonalising_ns(options, parameter) if storage.updates_whole else 0
    return adding_ns, updating_ns + whole_ns


def memory_passes_ns(
    step: Step,
    cluster: Cluster,
    storage: Storage,
    elements: tuple[Table, Table],
    summed_bytes: Table,
) -> tuple[Table, Table]:
    """Their memory traffic, given a device's `elements` of state and of finished gradient.

    One launch serves all the parameters, so none is charged here.
    """

    def passing_ns(moved_bytes: Table) -> Table:
        if storage.state_on_host:
            return _ns(host_seconds(cluster, moved_bytes))
        return kernel_ns(cluster.device, Kernel(moved_bytes, launches=0))

    state_elements, gradient_elements = elements
    is_copied = step.engine.updates_one_tensor or storage.state_on_host
    gradient_bytes = storage.copied_gradient_bytes if is_copied else storage.gradient_bytes
    updated_elements = gradient_elements if storage.lazy else state_elements
    moved_bytes = gradient_elements * gradient_bytes + updated_elements * storage.update_bytes
    adding_ns = passing_ns(2 * summed_bytes) if step.micro_batches > 1 else 0 * moved_bytes
    return adding_ns, passing_ns(moved_bytes)


def _own_matrices(parameter: TensorOptions) -> Table:
    """How many of a stack's matrices a device has a part of, under each way to store it."""
    pieces = parameter.values.pieces[parameter.numbers("source", gradient=True)]
    return np.asarray(np.ceil(np.divide(parameter.kind.shape[:-2], pieces[:, :-2])).prod(axis=1))


def _orthogonalising_ns(options: Options, parameter: TensorOptions) -> Table:
    """Each device works on the whole matrix, and keeps its own part (Liu et al., 2025)."""
    short, long = sorted(parameter.kind.shape[-2:])
    count, device = _own_matrices(parameter), options.collective_costs.cluster.device
    moved_bytes = 2 * count * short * long * element_bytes(_MUON_DTYPE)
    sizes = (short, long, short), (short, short, short), (short, short, long)
    kernels = (Kernel(moved_bytes, Matmul(count, *each, _MUON_DTYPE)) for each in sizes)
    return np.asarray(sum(kernel_ns(device, kernel, _MUON_ROUNDS) for kernel in kernels))


def whole_matrix_gather(options: Options, parameter: TensorOptions) -> Exchange:
    """Of an update that takes each matrix whole, over the axes that cut one."""
    shape, costs = parameter.kind.shape, options.collective_costs
    cuts = [[way.state[a][0] >= len(shape) - 2 for a in costs.active] for way in parameter.stored]
    axes = np.array([sum(is_cut << bit for bit, is_cut in enumerate(each)) for each in cuts])
    size = _own_matrices(parameter) * math.prod(shape[-2:]) * element_bytes(_MUON_DTYPE)
    ns = costs.ns_by_mask("all_gather", axes, size)
    return Exchange("all_gather", False, axes, size, (axes > 0).astype(float), ns)


def host_traffic_ns(options: Options, tensor: TensorOptions) -> tuple[Table, Amount]:
    """For each micro-batch, and once a step. An activation's has an axis for its layer's mode."""
    kind, cluster = tensor.kind, options.collective_costs.cluster
    if not (storage := kind.storage):
        size = tensor.elements(kind.waiting_copy) * element_bytes(kind.dtype)
        return np.outer(_ns(transfer_seconds(cluster, 2 * size)), only_in(FULL)), 0.0
    repeated, once = np.zeros((2, len(tensor.stored)))
    if storage.weights_on_host:
        is_read_again = kind.kept or bool(kind.reruns_to("shared"))
        passes = options.step.forward_passes + is_read_again
        repeated += passes * tensor.elements("source") * storage.weight_bytes
    if storage.state_on_host:
        elements = tensor.elements("source", gradient=True)
        gradient_bytes = elements * element_bytes(storage.master_weights)
        waits = waits_unreduced(options, tensor)
        repeated += gradient_bytes * ~waits
        once += gradient_bytes * waits
        if storage.weights_on_host:  # new weights that need gathering go to the device and back
            is_gathered = tensor.numbers("source") != tensor.numbers("source", gradient=True)
            elements = (elements + tensor.elements("source")) * is_gathered
        once += elements * storage.weight_bytes
    return _ns(transfer_seconds(cluster, repeated)), _ns(transfer_seconds(cluster, once))

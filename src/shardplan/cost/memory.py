"""The bytes that one device holds of a tensor, under each option of the copy that holds them.

`step/lifetimes.py` says when each `Holding` lasts. One that is `copied_from` another copy has a
table over both copies' options, and is empty where they can share a buffer.
"""

import numpy as np
from numpy.typing import NDArray

from shardplan.cost.options import Options
from shardplan.cost.tensor_options import TensorOptions
from shardplan.hardware.dtypes import element_bytes
from shardplan.layout.layout import PARTIAL, at_end
from shardplan.request.precision import MATMUL_FORMATS, Storage
from shardplan.solver.problem import Table
from shardplan.step.kinds import Copy, TensorKind
from shardplan.step.lifetimes import Content, Holding
from shardplan.step.step import Step

_OFFLOADED = ("state", "gradient", "accumulated", "landed")


def held_bytes(options: Options, tensor: TensorOptions, holding: Holding) -> Table:
    """With all of the buffer held, whatever the holding's `shares`."""
    copy, content, _, copied_from, *_ = holding
    storage = tensor.kind.storage
    if content == "staged":
        return _staged_bytes(tensor, copy)
    if storage and storage.state_on_host and copy == "source" and content in _OFFLOADED:
        return _offloaded_bytes(options, tensor, content, storage)
    if storage and content != "value" and options.step.engine.updates_one_tensor:
        return _one_tensor_optimizer_bytes(tensor, holding, storage)
    if storage and copy == "source":
        return _stored_bytes(options, tensor, holding, storage)
    if content == "gradient":
        if copied_from is None:
            return tensor.gradient_bytes(copy)
        is_moved = tensor.gradient_buffers(copied_from)[:, None] != tensor.gradient_buffers(copy)
        return np.where(
            is_moved | _is_made_apart(options.step, tensor.kind), tensor.gradient_bytes(copy), 0.0
        )
    if copy == "held" and (narrow := _kept_format(options.step, tensor.kind)):
        size = np.ceil(tensor.elements(copy) * MATMUL_FORMATS[narrow])
        rows = () if copied_from is None else (len(tensor.numbers(copied_from)),)
        return np.broadcast_to(size, (*rows, len(size)))  # a cast always makes a new buffer
    quantized = storage if storage and storage.groups else None  # a kernel reads it as it is
    element_size = quantized.weight_bytes if quantized else element_bytes(tensor.kind.dtype)
    size = np.ceil(tensor.elements(copy) * element_size)
    if copied_from is None:  # every micro-batch's part of a cache stays on the device
        return size * options.step.micro_batches if tensor.kind.cache else size
    has_another_type = bool(storage and not quantized and storage.weights != tensor.kind.dtype)
    is_made = (
        has_another_type or bool(storage and storage.weights_on_host)
    ) and copied_from == "source"
    return size * (is_made | (tensor.redistribution("forward", copied_from, copy).ns() > 0))


def _is_made_apart(step: Step, parameter: TensorKind) -> bool:
    """Whether a gradient needs a buffer on its way, even where the layouts agree."""
    is_added = step.micro_batches > 1 or len(parameter.readers) > 1
    is_offloaded = bool(parameter.storage and parameter.storage.state_on_host)
    return is_offloaded or (step.engine.allocates_gradients_late and is_added)


def _offloaded_bytes(
    options: Options, parameter: TensorOptions, content: Content, storage: Storage
) -> Table:
    """With the optimiser in main memory, only a gradient that is still to be reduced stays."""
    elements = parameter.elements("source", gradient=True)
    master_bytes = element_bytes(storage.master_weights)
    if content == "landed":
        return elements * master_bytes
    if content == "state":  # with no master copy, the optimiser still needs the weights there
        has_weights = storage.master or storage.weights_on_host
        return np.ceil(elements * (storage.state_bytes + (0 if has_weights else master_bytes)))
    size = parameter.gradients.shard_bytes[parameter.gradient_buffers("source")]
    return np.asarray(size * waits_unreduced(options, parameter))


def waits_unreduced(options: Options, parameter: TensorOptions) -> NDArray[np.bool_]:
    """Under each way to store it, whether its micro-batches' gradients are reduced as one sum."""
    differs = parameter.gradient_buffers("source") != parameter.numbers("source", gradient=True)
    return np.asarray(differs & (not options.step.engine.updates_one_tensor))


def _staged_bytes(tensor: TensorOptions, copy: Copy) -> Table:
    """PyTorch scatters only along a buffer's outermost dimension, so any other takes a copy."""
    paths, sources = tensor.values, tensor.numbers("source")
    before, after = paths.pieces[sources], paths.pieces[tensor.numbers(copy)]
    has_length = np.array(at_end(tensor.kind.shape)) > before
    is_inner = np.greater(np.cumsum(has_length, axis=1), has_length)
    is_cut_inside = ((after > before[:, None]) & is_inner[:, None]).any(axis=2)
    is_partial = np.array([PARTIAL in paths.layouts[each] for each in sources])
    return np.asarray((paths.shard_bytes[sources] * is_partial)[:, None] * is_cut_inside)


def _kept_format(step: Step, tensor: TensorKind) -> str | None:
    """The type that an activation is cast to, if only matmuls in that type keep it."""
    keepers = (step.kinds.operators[reader.operator] for reader in tensor.readers if reader.kept)
    is_narrow = step.profile.keeps_narrow_inputs and all(operator.fp8 for operator in keepers)
    return step.profile.matmul_format if is_narrow else None


def looked_up_elements(options: Options, table: TensorOptions) -> Table:
    """A sparse table's gradient on one device, which at worst has every row that was read."""
    (rows,) = at_end((table.kind.looked_up,), least=options.collective_costs.least)
    shape, sizes = table.kind.shape, options.mesh.sizes
    shards = np.array([option.weights.shard_shape(shape, sizes) for option in table.stored])
    return np.asarray(np.minimum(shards[:, 0], rows) * shards[:, 1], dtype=float)


def _stored_bytes(
    options: Options, parameter: TensorOptions, holding: Holding, storage: Storage
) -> Table:
    """What a parameter holds for the whole step: its weights, its state or its gradient."""
    if holding.content == "value":
        size = parameter.elements("source") * (storage.weight_bytes + storage.reference_bytes)
        if slices := storage.slices:
            ways = parameter.values.pieces[parameter.numbers("source")][:, slices.dimension]
            size = size * slices.padding(slices.features / ways)
        return np.asarray(np.ceil(size))
    if holding.content == "widened":
        master_bytes = element_bytes(storage.master_weights)
        is_narrow = storage.gradient_bytes < master_bytes and options.step.engine.widens_gradients
        return parameter.elements("source", gradient=True) * master_bytes * is_narrow
    if holding.content == "state":
        return np.ceil(parameter.elements("source", gradient=True) * storage.state_bytes)
    if holding.content == "accumulated" and options.step.micro_batches == 1:
        return np.zeros(len(parameter.stored))
    stages = options.collective_costs.cluster.devices // options.mesh.devices
    buffers = options.step.engine.gradient_buffer_bytes(storage, parameter.stored, stages)
    buffer_bytes = parameter.elements("source", gradient=True) * buffers
    return summed_gradient_bytes(options, parameter, storage) + buffer_bytes


def summed_gradient_bytes(options: Options, parameter: TensorOptions, storage: Storage) -> Table:
    """What each micro-batch adds its gradient to."""
    if parameter.kind.looked_up and not options.step.engine.updates_one_tensor:
        return looked_up_elements(options, parameter) * storage.gradient_bytes
    buffer_elements = parameter.gradients.shard_elements[parameter.gradient_buffers("source")]
    state_elements = parameter.elements("source", gradient=True)
    return dense_sum_bytes(options.step, storage, state_elements, buffer_elements)


def dense_sum_bytes(
    step: Step, storage: Storage, state_elements: Table, buffer_elements: Table
) -> Table:
    """The same for a dense gradient, given a device's elements of state and of its buffer."""
    if step.engine.updates_one_tensor:
        return state_elements * element_bytes(storage.master_weights)
    return buffer_elements * (storage.gradient_bytes + step.profile.accumulator_bytes)


def _one_tensor_optimizer_bytes(
    parameter: TensorOptions, holding: Holding, storage: Storage
) -> Table:
    """The optimiser sees one tensor, in the state's layout, and its gradient lies as that does."""
    copy, dtype = holding.copy, parameter.kind.dtype
    elements = parameter.elements(copy, gradient=True)
    master_bytes = element_bytes(storage.master_weights)
    if holding.content == "state":  # with no master copy, that tensor is extra if it lies otherwise
        is_extra = parameter.numbers(copy) != parameter.numbers(copy, gradient=True)
        extra_bytes = 0 if storage.master else is_extra * master_bytes
        return np.asarray(np.ceil(elements * (storage.state_bytes + extra_bytes)))
    if holding.content == "cast":
        return elements * master_bytes * (storage.master_weights != dtype)
    if holding.content == "sent":
        is_sent = parameter.redistribution("gradient", "source", copy).ns() > 0
        return elements * storage.gradient_bytes * is_sent
    return elements * (master_bytes if copy == "source" else element_bytes(dtype))

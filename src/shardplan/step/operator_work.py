"""The time of an operator's kernels, and what they keep, as a framework runs them."""

from dataclasses import replace
from functools import cache

import numpy as np

from shardplan.hardware.device import Device
from shardplan.hardware.dtypes import element_bytes, stored_bytes
from shardplan.hardware.kernels import (
    Amount,
    Kernel,
    kernel_seconds,
    peak_flops_per_second,
    widening_weights,
    with_tf32,
    within_power_limit,
)
from shardplan.hardware.makers import family_of
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.cross_entropy import CrossEntropy
from shardplan.operators.families.grouped_matmul import (
    is_unsplit_grouped_matmul,
    unsplit_grouped_matmul,
)
from shardplan.operators.families.sparse_attention import CompressedAttention
from shardplan.operators.info import OperatorInfo
from shardplan.operators.work import STATISTIC_BYTES, Shard
from shardplan.request.precision import MATMUL_FORMATS, Storage
from shardplan.request.profiles import Profile
from shardplan.step.eager_kernels import eager_kernels
from shardplan.step.kinds import OperatorKind
from shardplan.step.written_out import FORMS, MERGED

# On Blackwell, a score's exponential takes as long as its matmuls do for heads of this width, so
# narrower heads are no quicker (Zadouri et al., FlashAttention-4, 2026).
_BALANCED_HEAD_WIDTH = 128


def work_seconds(
    operator: OperatorKind,
    shard: Shard,
    device: Device,
    profile: Profile,
    *,
    again: bool = False,
) -> Amount:
    """All that it launches in a step or, when it runs `again`, its forward kernels."""
    info, usage = operator.info, operator.usage
    if operator.ends_graph:
        return 0.0
    if operator.form == MERGED:
        usage = replace(usage, gradients=usage.gradients | {1})
    unpacking = _unpacked_bytes(operator, shard)
    if operator.quantized:
        shard = shard.scaled({at: _share(info, at, own, shard) for at, own in operator.quantized})
    if profile.masks_unpicked_keys and isinstance(info, Attention | CompressedAttention):
        shard = shard.unbounded("chosen")
    kernels = info.forward(shard, usage) if again else info.kernels(shard, usage)
    if is_unsplit_grouped_matmul(info):  # its backward pass has a matmul for each gradient
        matmul = unsplit_grouped_matmul(info)
        gradients = replace(matmul, count=matmul.count * len(usage.gradients))
        kernels = [replace(k, matmul=p) for k, p in zip(kernels, (matmul, gradients), strict=False)]
    if profile.replays_steps and family_of(device) is None:  # only NVIDIA's GPUs have such graphs
        profile = _without_host(profile)
    if profile.launch_share != 1:
        launch_seconds = profile.launch_share * device.fit.launch_seconds
        device = replace(device, fit=replace(device.fit, launch_seconds=launch_seconds))
    if profile.cache_efficiency and info.caches:
        device = replace(
            device, fit=replace(device.fit, memory_efficiency=profile.cache_efficiency)
        )
    is_blackwell = device.fp4_gain > 0
    device = within_power_limit(
        device, profile.blackwell_flops_per_joule if is_blackwell else profile.flops_per_joule
    )
    if profile.tf32:
        device = with_tf32(device)
    if operator.beside_experts:
        kernels = [replace(each, launches=0) for each in kernels]
    if operator.fp8:
        narrow = profile.matmul_format or "fp8"
        kernels = _in_type(kernels, narrow)
        if profile.matmul_format and usage.gradients:
            # The input, and the result's gradient, are written both as they are and transposed.
            cast = [shard.input_bytes[0]] if again else [shard.input_bytes[0], *shard.output_bytes]
            moved = 1 + 2 * MATMUL_FORMATS[narrow] / element_bytes(info.dtypes[0])
            kernels += [Kernel(moved * size) for size in cast]
    if operator.quantized and not (usage.gradients or info.caches):
        kernels, device = _with_quantized_weights(operator, shard, kernels, device)
    passes = 2 if usage.gradients and not again else 1
    if np.any(unpacking):  # it is written, and the matmul reads it
        kernels = [*kernels, *[Kernel(2 * unpacking)] * passes]
    written_out: Amount = 0.0
    if form := FORMS.get(operator.form):
        moved_bytes = sum(form.traffic[:passes]) * form.elements(info, shard)
        written_out = kernel_seconds(device, Kernel(moved_bytes))
    if traffic := profile.eager_traffic:
        eager = eager_kernels(info, shard, backward=bool(usage.gradients) and not again)
        kernels = [*kernels, *(Kernel(traffic * each.moved_bytes) for each in eager)]
    if isinstance(info, Attention | CompressedAttention) and not info.caches:
        pairs = zip(kernels, (False, True), strict=False)
        seconds = (_attention_seconds(info, shard, *each, device, profile) for each in pairs)
        return sum(seconds, written_out)
    if isinstance(info, CrossEntropy):  # each way, it writes and reads every copy
        copying = 2 * _logit_copy_bytes(shard, profile)
        kernels = [replace(each, moved_bytes=each.moved_bytes + copying) for each in kernels]
    return sum((_seconds(each, device, profile) for each in kernels), written_out)


def _share(info: OperatorInfo, position: int, storage: Storage, shard: Shard) -> Amount:
    """A quantised weight's bytes, over those that it would have in the operator's own type."""
    padding = storage.slices.padding(shard.size("features")) if storage.slices else 1.0
    return padding * storage.weight_bytes / element_bytes(info.dtypes[position])


def _with_quantized_weights(
    operator: OperatorKind, shard: Shard, kernels: list[Kernel], device: Device
) -> tuple[list[Kernel], Device]:
    """How a server multiplies them. Inputs to blocks of FP8 get their own scales first."""
    storage, info = operator.quantized[0][1], operator.info
    if operator.fp8 and max(storage.groups) > 1:
        moved = shard.input_bytes[0] * (1 + 1 / element_bytes(info.dtypes[0]))
        launches = 0 if operator.beside_experts else len(operator.quantized)
        return [*kernels, Kernel(moved, launches=launches)], device
    if operator.fp8 or stored_bytes(storage.weights) >= 1:
        return kernels, device
    if storage.matmuls and device.fp4_gain:
        return _in_type(kernels, storage.matmuls), device
    return kernels, widening_weights(device)


def _in_type(kernels: list[Kernel], dtype: str) -> list[Kernel]:
    return [replace(k, matmul=k.matmul and replace(k.matmul, dtype=dtype)) for k in kernels]


@cache
def _without_host(profile: Profile) -> Profile:
    return replace(profile, host_seconds=0.0)


def kept_bytes(operator: OperatorKind, shard: Shard, profile: Profile) -> Amount:
    """All that it keeps for its backward pass, besides operands."""
    info = operator.info
    own = info.kept_bytes(shard, operator.usage)
    if operator.copies_input:
        elements = shard.input_bytes[0] / element_bytes(info.dtypes[0])
        return own + profile.adapter_input_bytes * elements
    if form := FORMS.get(operator.form):
        return own + form.kept * form.elements(info, shard)
    if isinstance(info, CrossEntropy):
        return own + _logit_copy_bytes(shard, profile)
    if isinstance(info, Attention) and profile.score_passes:
        # The softmax, and dropout's result and mask.
        return own + info.scores(shard) * (2 * element_bytes(info.dtypes[0]) + 1)
    return own


def workspace_bytes(
    operator: OperatorKind, shard: Shard, profile: Profile, *, backward: bool
) -> Amount:
    """What it needs only while the kernels of one pass run, besides operands and results."""
    if isinstance(operator.info, CrossEntropy) and operator.in_reference and not backward:
        # The reference makes its own logits and their copies, while the policy's wait.
        waiting = shard.input_bytes[0] + STATISTIC_BYTES * shard.size("d", "classes")
        return waiting if profile.logit_copies else 0.0
    if form := FORMS.get(operator.form):
        return form.workspace[backward] * form.elements(operator.info, shard)
    return _unpacked_bytes(operator, shard)


def _unpacked_bytes(operator: OperatorKind, shard: Shard) -> Amount:
    """In training, a quantised weight is unpacked to its matmul's type for each pass."""
    if operator.fp8 or not operator.usage.gradients:
        return 0.0
    return shard.total_bytes(frozenset(at for at, _ in operator.quantized))


def _logit_copy_bytes(shard: Shard, profile: Profile) -> Amount:
    return profile.logit_copies * STATISTIC_BYTES * shard.size("d", "classes")


def _seconds(kernel: Kernel, device: Device, profile: Profile) -> Amount:
    if kernel.matmul is None:
        moved = kernel.moved_bytes * profile.elementwise_traffic
        return kernel_seconds(device, Kernel(moved, None, kernel.launches))
    seconds = profile.matmul_time * kernel_seconds(device, kernel)
    return np.maximum(seconds, profile.host_seconds)


def _attention_seconds(
    info: Attention | CompressedAttention,
    shard: Shard,
    fused: Kernel,
    backward: bool,
    device: Device,
    profile: Profile,
) -> Amount:
    assert fused.matmul
    if profile.score_passes and isinstance(info, Attention):
        matmuls = info.unfused(shard, backward=backward)
        moved = profile.score_passes * info.scores(shard) * element_bytes(info.dtypes[0])
        seconds = profile.matmul_time * kernel_seconds(device, matmuls)
        seconds = seconds + kernel_seconds(device, Kernel(moved))  # the softmax
        return np.maximum(seconds, (matmuls.launches + 1) * profile.host_seconds)
    if profile.attention_efficiency is None:
        return _seconds(fused, device, profile)
    rate = peak_flops_per_second(device, fused.matmul.dtype) * device.fit.compute_efficiency
    rate *= profile.attention_efficiency
    seconds = fused.matmul.flops / min(rate, profile.most_attention_flops_per_second or rate)
    if device.fp4_gain:
        seconds = seconds * np.maximum(1, _BALANCED_HEAD_WIDTH / fused.matmul.depth)
    seconds = seconds * (profile.attention_backward_time if backward else 1)
    moving_seconds = kernel_seconds(device, Kernel(fused.moved_bytes))
    seconds = np.maximum(device.fit.launch_seconds + seconds, moving_seconds)
    return np.maximum(seconds, profile.host_seconds)

"""What Megatron-LM runs as separate PyTorch operators, for what its fused kernels lack.

See `_apply_bias`, `weighted_bias_quick_geglu_impl` and `apply_rotary_pos_emb` in megatron/core.
Traffic is counted in passes over the operator's result in 16 bits, so reading or writing float32 is
two passes, and a mask half of one.
"""

from shardplan.hardware.kernels import Kernel
from shardplan.operators.families.grouped_matmul import GroupedMatMul
from shardplan.operators.families.rotary import RotaryEmbedding
from shardplan.operators.info import OperatorInfo
from shardplan.operators.work import Shard

# The second matmul's bias is scaled by the router's float32 weights, for one expert at a time.
_BIAS = {"scale": 2, "add": 5, "join": 4, "narrow": 3}
_BIAS_BACKWARD = {"widen": 3, "narrow": 3, "two products": 8, "their sums": 4, "join": 2}
_CLAMP = {"clamp": 2, "join": 2}
_CLAMP_BACKWARD = {"compare": 1.5, "select": 2.5, "join": 2}
_SECOND_BOUND_BACKWARD = {"compare": 1.5, "and": 1.5}
_ROTATION = {"two products": 4, "negate": 1, "join": 2, "add": 3}  # and the same backward


def eager_kernels(info: OperatorInfo, shard: Shard, *, backward: bool) -> list[Kernel]:
    """Those that it adds to an operator's forward pass, and to any backward pass."""
    steps: list[dict[str, int] | dict[str, float]] = []
    if isinstance(info, GroupedMatMul) and len(info.inputs) == 3 and info.output_num == 1:
        steps = [_BIAS, _BIAS_BACKWARD] if backward else [_BIAS]
    elif isinstance(info, RotaryEmbedding) and info.scaled:
        steps = [_ROTATION] * (1 + backward)
    elif info.type == "Clip":
        steps = [_CLAMP, _CLAMP_BACKWARD] if backward else [_CLAMP]
        if backward and {"min", "max"} <= info.attributes.keys():
            steps.append(_SECOND_BOUND_BACKWARD)
    return [Kernel(passes * shard.output_bytes[0]) for each in steps for passes in each.values()]

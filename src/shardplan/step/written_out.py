"""What transformers' modules run as plain PyTorch operators, where other engines have one kernel.

See `LlamaRMSNorm` and `apply_rotary_pos_emb` in its models, and `lora.Linear.forward` in PEFT. All
sizes are bytes for each element of the operator's first input, which has 16 bits, and come on top
of the one kernel's.
"""

from typing import NamedTuple

from shardplan.operators.families.rotary import RotaryEmbedding
from shardplan.step.kinds import OperatorKind


class Overhead(NamedTuple):
    """The pairs are for the forward pass and for the backward pass."""

    kept: int = 0
    workspace: tuple[int, int] = (0, 0)
    traffic: tuple[int, int] = (0, 0)


# It widens its input, and keeps that in its place. Squaring, scaling and narrowing each make a new
# tensor. Autograd takes eleven steps back through them, with four in float32 alive at once.
_NORM = Overhead(kept=2, workspace=(8, 16), traffic=(32, 78))
_NORMALISED_BYTES = 2  # also kept, for the gradient of the weight
# Two products, a negated half, and the two halves joined.
_ROTATION = Overhead(workspace=(6, 6), traffic=(10, 10))
# It widens its input to float32, and autocast narrows that again. Its gradient takes the same steps.
_ADAPTER = Overhead(workspace=(4, 4), traffic=(12, 12))


def overhead(operator: OperatorKind) -> Overhead:
    """Of an operator as transformers writes it."""
    if operator.info.type == "RMSNorm":
        return _NORM._replace(kept=_NORM.kept + _NORMALISED_BYTES * (1 in operator.usage.gradients))
    if isinstance(operator.info, RotaryEmbedding):
        return _ROTATION
    return _ADAPTER if operator.copies_input else Overhead()

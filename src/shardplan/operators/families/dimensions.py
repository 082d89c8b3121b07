"""Rules and checks that several families share."""

from collections.abc import Collection, Mapping, Sequence

from shardplan.errors import ShardplanError
from shardplan.hardware.dtypes import element_bytes, is_float
from shardplan.layout.layout import Shape
from shardplan.operators.info import OperatorInfo
from shardplan.operators.rule import Rule

MAX_PARTS = 1024


def rule_of(
    inputs: Sequence[Sequence[str]],
    outputs: Sequence[Sequence[str]],
    sizes: Mapping[str, int],
    *,
    whole: Collection[str] = (),
    reduced: Collection[str] = (),
) -> Rule:
    """A rule from a word for each dimension of each operand."""
    sides = (", ".join(" ".join(words) for words in side) for side in (inputs, outputs))
    return Rule.parse(" -> ".join(sides), sizes, whole=whole, reduced=reduced)


def aligned_words(
    shapes: Sequence[Shape], changed: Collection[int]
) -> tuple[list[list[str]], dict[str, int], list[str]]:
    """Words, sizes and whole factors. Each operand has its own factor for a changed dimension."""
    words = [
        [f"whole{axis}_{index}" if axis in changed else f"d{axis}" for axis in range(len(shape))]
        for index, shape in enumerate(shapes)
    ]
    sizes = {
        name: size
        for names, shape in zip(words, shapes, strict=True)
        for name, size in zip(names, shape, strict=True)
    }
    return words, sizes, [name for name in sizes if name.startswith("whole")]


def aligned(inputs: Sequence[Shape], outputs: Sequence[Shape], changed: Collection[int]) -> Rule:
    """Operands of one rank. The changed dimensions stay whole, and the others split alike."""
    words, sizes, whole = aligned_words([*inputs, *outputs], changed)
    return rule_of(words[: len(inputs)], words[len(inputs) :], sizes, whole=whole)


def stretched(shape: Shape, target: Mapping[str, int]) -> list[str] | None:
    """A shape in the words of the target that it broadcasts to; None if it doesn't."""
    words = []
    for size, word in zip(shape[::-1], reversed(list(target)), strict=False):
        if size not in (1, target[word]):
            return None
        words.append(word if size == target[word] else "1")
    return words[::-1] if len(words) == len(shape) else None


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with one dimension replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def new_axis(info: OperatorInfo, axis: int) -> int:
    """The place of a dimension that is added to the first input's, counted from the front."""
    rank = len(info.inputs[0]) + 1
    if not -rank <= axis < rank:
        raise ShardplanError(
            f"{info.type} of {info.inputs[0]} can't add axis {axis}; use {-rank} to {rank - 1}"
        )
    return axis % rank


def require_each_dimension(info: OperatorInfo, **attributes: Sequence[object]) -> None:
    """Refuse an attribute that lacks an entry for each dimension of the first input."""
    for name, values in attributes.items():
        if len(values) != len(info.inputs[0]):
            raise ShardplanError(
                f"{info.type} of {info.inputs[0]} has {name}={values}; give"
                f" {len(info.inputs[0])} entries, one for each dimension"
            )


def widest(dtypes: Sequence[str], shapes: Sequence[Shape]) -> str:
    """The widest type wins, floats first, but a scalar doesn't widen a tensor."""
    return max(
        (is_float(dtype), dtype != "bool", bool(shape), element_bytes(dtype), dtype)
        for dtype, shape in zip(dtypes, shapes, strict=True)
    )[-1]

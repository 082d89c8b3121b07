"""Where a module asks for float32. In a module that is wholly float32, no type shows that."""

from collections.abc import Iterable, Sequence

# Where the two multiplied tensors are among each product's tensors.
_PRODUCTS = dict.fromkeys(
    """linear matmul mm bmm mv dot tensordot convolution conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d scaled_dot_product_attention""".split(),
    slice(0, 2),
)
_PRODUCTS |= {"addmm": slice(1, 3), "baddbmm": slice(1, 3), "einsum": slice(None)}
# A `.pt2` file gives a type by its number.
_FLOAT32 = ("torch.float32", "7")


def turns_autocast_off(dtype: object, enabled: bool) -> bool:
    """Whether `torch.autocast` with these arguments leaves float32 operators alone."""
    return not enabled or str(dtype) in _FLOAT32


class FloatCalls:
    """The results of `Tensor.float()` that no operator has read yet, and their views, by name.

    `.to(torch.float32)` doesn't count, because a trace can't tell it from `.to(x.dtype)`.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()

    def add(self, names: Iterable[str]) -> None:
        """Note the results of `float()`."""
        self._names.update(names)

    def follow(self, base: str, views: Iterable[str]) -> None:
        """Note some views, if they are of such a result."""
        if base in self._names:
            self._names.remove(base)
            self._names.update(views)

    def reach(self, operator: str, operands: Sequence[str]) -> bool:
        """Whether an operator is to run in float32. A product needs `float()` on both sides.

        Only the first reader counts: where `float()` does nothing, the trace gives its result to
        all later readers of the original tensor too.
        """
        if operator in _PRODUCTS:
            found = self._names.issuperset(operands[_PRODUCTS[operator]])
        else:
            found = not self._names.isdisjoint(operands)
        self._names.difference_update(operands)
        return found

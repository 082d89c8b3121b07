"""An exported program's nodes, in the form that live programs and `.pt2` files share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardplan.importers.tracing.values import Spec, instances_in

VIEWS = frozenset(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze alias t mT transpose
    swapaxes permute movedim slice select narrow split split_with_sizes chunk unbind
    expand view_as_complex view_as_real real imag""".split()
)


class Name(str):
    """An argument that refers to an earlier result."""

    __slots__ = ()


@dataclass(frozen=True)
class Node:
    """`target` is like `aten.add`. `specs` is called only if there are tensor `results`."""

    name: str
    target: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    results: Sequence[str]
    specs: Callable[[], list[Spec]]
    scope: str
    written: Sequence[str]  # the arguments that it changes in place
    function: Callable[..., Any] | None = None  # torch's own, if the program is a live one
    method: str = ""  # the function that the model's own code called, such as `float`
    complex: Collection[str] = ()  # those of its operands and results that are

    @property
    def operands(self) -> list[Name]:
        """List the names of the tensors that it reads."""
        return instances_in([*self.arguments, *self.keywords.values()], Name)

    @property
    def word(self) -> str:
        """The operator without its namespace, like `add`."""
        return self.target.rpartition(".")[2]

"""Complex tensors as real ones, with the two parts in a last dimension, as `view_as_real` has them.

Rotary embeddings need only products and changes of shape, which become real operators that can be
split. Any other operator on complex numbers has no rule.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardplan.extras import require
from shardplan.importers.torch.nodes import VIEWS, Name, Node
from shardplan.importers.tracing.building import broadcast
from shardplan.importers.tracing.translation import UnsupportedError
from shardplan.importers.tracing.values import Spec, Value, op, results

# These treat the two parts alike.
_ON_EACH_PART = VIEWS | {
    *"to contiguous clone detach lift_fresh_copy index index_select neg".split()
}


class _Parts(NamedTuple):
    real: Value
    imaginary: Value


def _product(z: _Parts, w: _Parts) -> _Parts:
    return _Parts(
        op("Sub", op("Mul", z.real, w.real), op("Mul", z.imaginary, w.imaginary)),
        op("Add", op("Mul", z.real, w.imaginary), op("Mul", z.imaginary, w.real)),
    )


def _parts_of(pairs: Value) -> _Parts:
    if pairs.type == "Stack" and pairs.info.axis in (-1, pairs.rank - 1):
        return _Parts(*pairs.inputs)
    return _Parts(*results("Unstack", pairs, axis=-1))


def in_parts(
    node: Node,
    handler: Callable[..., Any] | None,
    specs: Sequence[Spec],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Value:
    """Return a node's result. `handler` translates the same operator on real numbers."""
    if node.word in ("view_as_complex", "view_as_real"):
        return arguments[0]  # type: ignore[no-any-return]
    named = zip(node.arguments, arguments, strict=True)
    given: list[Any] = [
        _parts_of(x) if isinstance(n, Name) and n in node.complex else x for n, x in named
    ]
    each = Spec(specs[0].shape[:-1], specs[0].dtype)
    match node.word.strip("_"), given:
        case "real" | "imag", [_Parts(real, imaginary)]:
            return real if node.word == "real" else imaginary
        case "polar", [length, angle]:
            made = _Parts(*(op("Mul", length, op(wave, angle)) for wave in ("Cos", "Sin")))
        case "conj", [_Parts(real, imaginary)]:
            made = _Parts(real, op("Neg", imaginary))
        case "mul", [_Parts() as z, _Parts() as w]:
            made = _product(z, w)
        case "mul", [_Parts() as z, Value() | float() | int() as scale]:
            made = _Parts(*(op("Mul", part, scale) for part in z))
        case word, [_Parts() as z, *others] if (
            handler
            and word in _ON_EACH_PART
            and len(specs) == 1
            and node.results[0] in node.complex
        ):
            made = _Parts(*(handler([each], part, *others, **keywords) for part in z))
        case _:
            raise UnsupportedError("complex numbers")
    return op("Stack", *(broadcast(part, each.shape) for part in made), axis=-1)


def on_pairs(node: Node) -> Callable[..., Any]:
    """Wrap a live node's own function so that it takes and returns pairs."""
    torch = require("torch", "torch", "from_torch")
    tree_map = torch.utils._pytree.tree_map

    def as_complex(name: object, x: Any) -> Any:
        if not (isinstance(name, Name) and name in node.complex):
            return x
        return torch.view_as_complex(x.to(torch.promote_types(x.dtype, torch.float32)).contiguous())

    def as_pairs(x: Any) -> Any:
        return torch.view_as_real(x.resolve_conj()) if torch.is_tensor(x) and x.is_complex() else x

    def function(*arguments: Any, **keywords: Any) -> Any:
        assert node.function
        names, given = [[*node.arguments], {**node.keywords}], [[*arguments], keywords]
        taken, named = tree_map(as_complex, names, given)
        return tree_map(as_pairs, node.function(*taken, **named))

    return function

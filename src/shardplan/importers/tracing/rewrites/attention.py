"""Rewrites around attention: rotary chains, causal masks, repeated KV heads and packed heads."""

import itertools
from typing import Any

import numpy as np

from shardplan.importers.tracing.building import cast, reshape, transpose
from shardplan.importers.tracing.evaluation import Guess, sample
from shardplan.importers.tracing.rewrites.views import scalar_of, unbroadcast, uncast
from shardplan.importers.tracing.values import Origin, Value, op, rebuilt, rewrites

# Between (batch, length, heads, width) and (batch, heads, length, width).
HEADS_FIRST = (0, 2, 1, 3)
# An additive mask hides a score with anything below this.
HIDDEN = -1e3
# What integer inputs might hold: flags, a length, positions. A score counts if any shows it.
_GUESSES: list[Guess] = [
    lambda index: 0,
    lambda index: 1,
    lambda index: 2**30,
    lambda index: index[-1] + 1 if index else 1,
]


@rewrites("Add")
def _is_rotary(value: Value) -> Value | None:
    found = rotary_operands(value)
    return found and cast(op("RotaryEmbedding", *found), value.dtype)


def rotary_operands(value: Value) -> tuple[Value, Value, Value] | None:
    """Return the operands of `x * cos + concat(-second half, first half) * sin`."""
    terms = [term for term in value.inputs if term.type == "Mul" and len(term.inputs) == 2]
    for first, second in itertools.permutations(terms, 2):
        for (x, cos), (rotated, sin) in itertools.product(
            itertools.permutations(first.inputs), itertools.permutations(second.inputs)
        ):
            if _is_rotate_half(uncast(rotated), uncast(x)):
                return uncast(x), cos, sin
    return None


def _is_rotate_half(rotated: Value, x: Value) -> bool:
    if rotated.type != "Concat" or rotated.shape != x.shape or len(rotated.inputs) != 2:
        return False
    negated, low = rotated.inputs
    return negated.type == "Neg" and (half_of(low, x), half_of(negated.inputs[0], x)) == (0, 1)


def half_of(part: Value, x: Value) -> int | None:
    """Say which half of the last dimension of `x` this part is, if either."""
    halved = (*x.shape[:-1], x.shape[-1] // 2)
    if part.type not in ("Slice", "Split") or part.shape != halved:
        return None
    if uncast(part.inputs[0]) is not x:
        return None
    return part.index if part.type == "Split" else int(part.info.begin[-1] // halved[-1])


@rewrites("Attention")
def _repeats_no_kv_heads(value: Value) -> Value | None:
    query, key, values, *mask = value.inputs
    sources = [_before_repeating(each) for each in (key, values)]
    if value.info.heads or sources[0] is key or sources[0].shape[1] != sources[1].shape[1]:
        return None
    return rebuilt(value, query, *sources, *mask)


def _before_repeating(x: Value) -> Value:
    """Heads may have been repeated before or after the transpose that put them second."""
    moved = x.type == "Transpose" and x.info.perm == HEADS_FIRST
    flat, axis = (x.inputs[0], 2) if moved else (x, 1)
    copies = flat.inputs[0] if flat.type == "Reshape" else flat
    if copies.type != "BroadcastTo" or flat.rank != 4:
        return x
    source = copies.inputs[0]
    shape = (1,) * (copies.rank - source.rank) + source.shape
    heads = shape[axis]
    before, after = flat.shape[:axis], flat.shape[axis + 1 :]
    if shape not in ((*before, heads, 1, *after), (*before, 1, *after)):
        return x
    source = reshape(source, (*before, heads, *after))
    return transpose(source, HEADS_FIRST) if moved else source


@rewrites("Attention")
def _reads_no_dense_mask(value: Value) -> Value | None:
    """A causal mask becomes a flag. Only one that holds something learned is still read."""
    *operands, mask = value.inputs
    if len(operands) < 3 or value.info.heads or value.info.sinks or value.info.selected:
        return None
    if unbroadcast(mask) is not mask:
        return rebuilt(value, *operands, unbroadcast(mask))
    if value.info.causal:
        return None
    pattern = _pattern(mask, operands[0].shape[2], operands[1].shape[2])
    if pattern is None or (not pattern and mask.origin != Origin.CONSTANT):
        return None
    if mask.origin == Origin.LIVE:
        operands.append(mask)
    return rebuilt(value, *operands, exact={"mask": mask}, **pattern)


def _pattern(mask: Value, queries: int, keys: int) -> dict[str, Any] | None:
    """The attributes that hide what the mask hides, judged by rows of its first and last planes."""
    queries, keys = int(queries), int(keys)
    rows, columns = np.unique(np.linspace(0, queries - 1, 9).astype(int))[:, None], np.arange(keys)
    planes = [np.array([0, int(size) - 1])[:, None, None] for size in mask.shape[:-2]]
    index = [*planes, rows, columns][-mask.rank :] if mask.rank else []
    index = [at % int(size) for at, size in zip(index, mask.shape, strict=True)]
    samples = [each for guess in _GUESSES if (each := sample(mask, index, guess=guess)) is not None]
    if len(samples) < len(_GUESSES):
        return None
    entries = np.max(np.broadcast_arrays(*samples), axis=0)
    visible = entries if mask.dtype == "bool" else entries > HIDDEN
    if visible.all():
        return {} if mask.dtype == "bool" or not entries.any() else None
    visible = np.broadcast_to(visible, (2, len(rows), keys))
    positions = rows + keys - queries  # of the queries, among the keys
    behind, reach = positions - columns, int(visible[0, -1].sum())
    if (visible == ((behind >= 0) & (behind < reach))).all():
        return {"causal": True, "window": reach if reach < keys else None}
    chunk = int(np.gcd.reduce(visible[0].argmax(-1)))  # each row's first key starts a chunk
    if chunk and (visible == ((behind >= 0) & (columns // chunk == positions // chunk))).all():
        return {"causal": True, "window": chunk, "chunked": True}
    return None


@rewrites("Attention")
def _keeps_heads_packed(value: Value) -> Value | None:
    """With heads in the last dimension, the solver has no views to decide around attention."""
    if value.info.heads or len({each.shape[3] for each in value.inputs[:3]}) > 1:
        return None
    views = [view for each in value.inputs[:3] if (view := packed(each, heads_first=True))]
    if len(views) < 3:
        return None
    batch, heads, length, width = value.shape
    result = rebuilt(value, *views, *value.inputs[3:], heads=heads)
    return transpose(reshape(result, (batch, length, heads, width)), HEADS_FIRST)


def packed(x: Value, *, heads_first: bool) -> Value | None:
    """View `x` as (batch, length, heads x width), if no copy is needed for that."""
    if (key := ("packed", heads_first)) not in x.forms:
        x.forms[key] = _packed(x, heads_first)
    view: Value | None = x.forms[key]
    return view


def _packed(x: Value, heads_first: bool) -> Value | None:
    if x.type == "Transpose" and x.info.perm == HEADS_FIRST:
        return packed(x.inputs[0], heads_first=not heads_first)
    if x.type in ("Reshape", "Split") and not heads_first:
        view = reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))
        return None if view.inputs == (x,) else view
    if x.type == "Mul" and not heads_first and [y.shape[2:] for y in x.inputs[1:]] == [(1, 1)]:
        inner, factors = packed(x.inputs[0], heads_first=False), x.inputs[1]  # one for each token
        return inner and rebuilt(x, inner, reshape(factors, factors.shape[:3]))
    by_head = x.type in ("RMSNorm", "LayerNorm") or (x.type == "RotaryEmbedding" and heads_first)
    if not by_head and x.type != "Cast" and scalar_of(x) is None:
        return None
    if (inner := packed(x.inputs[0], heads_first=heads_first)) is None:
        return None
    changes = {"heads": x.shape[1 if heads_first else 2]} if by_head else {}
    return rebuilt(x, inner, *x.inputs[1:], **changes)

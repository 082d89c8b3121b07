"""The rewrite that finds a mixture of experts, as transformers writes it with grouped matmuls.

That sorts all tokens' choices at once, which no device could do for its own tokens alone.
"""

from functools import cache

from shardplan.importers.tracing.building import cast, reshape, swap
from shardplan.importers.tracing.rewrites.matching import expect, made_from, reduced_axes
from shardplan.importers.tracing.rewrites.routers import routed
from shardplan.importers.tracing.rewrites.views import scalar_of, uncast
from shardplan.importers.tracing.values import Value, name_calls, op, rebuilt, results, rewrites
from shardplan.operators.families.grouped_matmul import SORTED_MATMULS


@rewrites("ReduceSum")
def _is_a_mixture(value: Value) -> Value | None:
    """Rows are sorted by expert, multiplied, put back, weighted, and summed for each token."""
    rows, weights = made_from(value.inputs[0], "Mul", 2)
    (put_back,) = made_from(rows, "Reshape")
    _, order, rows = made_from(put_back, "IndexPut", 3)
    (choices,) = made_from(made_from(order, "Sort")[0], "Reshape")
    expect(put_back.shape == rows.shape and not (put_back.info.axis or put_back.info.accumulate))
    expect(value.inputs[0].shape == (*choices.shape, rows.shape[-1]) and reduced_axes(value) == {1})
    expect(order.index == 1 and not order.info.descending)
    expect(weights.shape == (*choices.shape, 1) and choices.rank == 2)
    mixture = _Mixture(order, reshape(uncast(weights), choices.shape), choices)
    summed = op("Combine", mixture.by_expert(rows), *mixture.routes, k=choices.shape[1])
    return cast(reshape(summed, value.shape), value.dtype)


class _Mixture:
    """Makes each value of the sorted rows again, with a dimension for the experts."""

    def __init__(self, order: Value, weights: Value, choices: Value) -> None:
        self._order, self._weights, self._choices = order, weights, choices
        self._experts = 0
        self.routes: list[Value] = []
        self.by_expert, self._matmul = cache(self._by_expert), cache(self._grouped)

    def _by_expert(self, rows: Value) -> Value:
        expect(rows.rank == 2 and rows.shape[0] == self._order.shape[0] and bool(rows.call))
        if rows.type == "Embedding":
            return self._dispatched(*rows.inputs)
        if rows.type == "Split":
            expect(rows.info.axis == 1 and bool(rows.info.output_num))
            return self._matmul(rows.inputs[0], rows.info.output_num)[rows.index]
        if rows.type == "Slice":  # the gate's columns and the others take turns
            (both,), first = rows.inputs, int(rows.info.begin[1])
            expect(rows.info.step == (1, 2) and both.shape == (rows.shape[0], 2 * rows.shape[1]))
            return self._matmul(both, 2, interleaved=True)[first]
        if (
            rows.info.elementwise
            and not self._bias(rows)
            and rows.type not in ("BroadcastTo", "Tril", "Triu", "PReLU")
        ):
            return rebuilt(rows, *map(self.by_expert, rows.inputs))
        return self._matmul(rows, 1)[0]

    def _dispatched(self, x: Value, tokens: Value) -> Value:
        """Tokens that were flattened for it stay apart, and keep their roles."""
        expect(made_from(tokens, "FloorDiv") == (self._order,) and not self.routes)
        expect(scalar_of(tokens) == self._choices.shape[1])
        flat = x.before("Cast", "RMSNorm")
        if flat.type == "Reshape" and flat.inputs[0].shape[-1:] == x.shape[-1:]:
            x = reshape(x, flat.inputs[0].shape)
        weights, self._choices = routed(self._weights, self._choices, x.shape[:-1])
        rows, *self.routes = results("Dispatch", x, weights, self._choices, experts=self._experts)
        return rows

    def _bias(self, rows: Value) -> list[Value]:
        """Find the table of biases, if these rows are a sum with their experts' rows of one."""
        added = uncast(rows.inputs[-1]) if rows.type == "Add" else rows
        chosen = added.inputs[1] if added.type == "Embedding" else rows
        return [added.inputs[0]] if chosen.call is self._order.call and chosen.index == 0 else []

    def _grouped(self, matmul: Value, parts: int, interleaved: bool = False) -> tuple[Value, ...]:
        """Its groups must end where a running count of each expert's choices does."""
        biases = self._bias(matmul)
        matmul = matmul.inputs[0] if biases else matmul
        rows, matrices, ends = made_from(matmul, "Unknown", 3)
        counts = made_from(ends.before("Cast"), "CumSum")[0].before("Cast")
        counted = made_from(counts, "Unknown")[0].before("Cast")
        expect(matmul.info.label in SORTED_MATMULS and counts.info.label == "aten.histc")
        expect(counted.call is self._order.call and counted.index == 0 and matrices.rank == 3)
        self._experts, is_transposed = matrices.shape[0], matrices.type == "Transpose"
        weight = swap(matrices, 1, 2) if is_transposed else matrices
        operands, exact = (self.by_expert(rows), weight, *biases), {"choices": self._choices}
        form = {"output_num": parts, "transpose_b": is_transposed, "interleaved": interleaved}
        made = results("GroupedMatMul", *operands, exact=exact, **form)
        assert matmul.call and made[0].call
        name_calls(made, matmul.call.scope or "")
        if weight.name and weight.name.endswith("_proj"):  # as a config names it
            made[0].call.scope = weight.name.removesuffix("_proj")
        return made

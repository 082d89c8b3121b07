"""A plan's operators as kernels on this device's shards, each with a backward pass of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd import grad_mode

from shardplan.engines.matching import Match
from shardplan.engines.torch.calls.binding import strategy_for
from shardplan.engines.torch.lowering.unplanned import Unplanned, run
from shardplan.engines.torch.shards.local import Local
from shardplan.engines.torch.shards.ranks import Share
from shardplan.engines.torch.shards.weights import typed
from shardplan.importers.tracing.values import Call
from shardplan.layout.layout import Layout
from shardplan.result.execution_plan import PlannedOperator

_Saved = tuple[int | None, Tensor]


class Tape:
    """One run of a function under autograd. `operands` are by position, and some need gradients.

    Its backward pass can be given other copies of the operands, so that these need not be kept.
    """

    def __init__(
        self,
        function: Callable[[Mapping[int, Tensor]], Sequence[Tensor]],
        operands: Mapping[int, Tensor],
        needs: Sequence[int],
    ) -> None:
        self._operands = {at: x.detach().requires_grad_(at in needs) for at, x in operands.items()}
        self._needs, self._copies = needs, dict[int, Tensor]()
        self.saved: set[int] = set()  # the operands that the backward pass reads
        hooks = torch.autograd.graph.saved_tensors_hooks(self._packed, self._unpacked)
        with torch.enable_grad(), hooks, grad_mode._force_original_view_tracking(True):
            self._results = function(self._operands)
        self.results = [each.detach() for each in self._results]

    def _packed(self, x: Tensor) -> _Saved:
        base = x if x._base is None else x._base
        position = next((at for at, operand in self._operands.items() if operand is base), None)
        self.saved.update([] if position is None else [position])
        return position, x

    def _unpacked(self, saved: _Saved) -> Tensor:
        position, x = saved
        if position is None or position not in self._copies:
            return x
        copy = self._copies[position]
        return copy if x._base is None else x._view_func_unsafe(copy)

    def gradients(
        self, of_results: Sequence[Tensor | None], copies: Mapping[int, Tensor] = {}
    ) -> dict[int, Tensor]:
        """Return the operands' gradients, by position."""
        pairs = zip(self._results, of_results, strict=False)
        given = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
        if not (given and self._needs):
            return {}
        self._copies, wanted = dict(copies), [self._operands[at] for at in self._needs]
        results, gradients = zip(*given, strict=True)
        made = torch.autograd.grad(results, wanted, gradients, allow_unused=True)
        return {at: each for at, each in zip(self._needs, made, strict=True) if each is not None}


class Operators:
    """Those of one call. One that the module has no call for passes its operand on."""

    def __init__(self, matched: Match, context: Unplanned) -> None:
        self._matched, self.context = matched, context

    def positions(self, operator: PlannedOperator) -> list[int]:
        """List the operands that the plan moves. The kernel makes its own part of any other."""
        return [at for at in self._matched.operands.get(operator.node.name, [0]) if at is not None]

    def run(
        self,
        operator: PlannedOperator,
        operands: Mapping[int, Tensor],
        needs: Sequence[int],
        rows: slice | None = None,
    ) -> Tape:
        """Run it, and any dropout that the module has and the plan lacks. `rows` is for a loss."""
        node, local = operator.node, self._local(operator)
        if local and rows:
            local = _on_rows(local, rows)
        others = self._unplanned_operands(operator, local) if local else {}

        def results(own: Mapping[int, Tensor]) -> list[Tensor]:
            paired = enumerate(self._matched.operands.get(node.name, [0]))
            given = [others[at] if position is None else own[position] for at, position in paired]
            made = list(map(typed, run(local, given) if local else given, node.info.output_dtypes))
            for at, (name, layout) in enumerate(zip(node.results, operator.outputs, strict=False)):
                for call in self._matched.dropouts.get(name, ()):
                    on_shards = self._on_shards(call, strategy_for(call, [(0, layout)], layout))
                    masks = map(self.context.part, call.inputs[1:], on_shards.inputs[1:])
                    (made[at],) = run(on_shards, [made[at], *masks])
            return made

        return Tape(results, operands, needs)

    def _unplanned_operands(self, operator: PlannedOperator, local: Local) -> dict[int, Tensor]:
        types, operands = operator.node.info.dtypes, {}
        for at, position in enumerate(self._matched.operands[operator.node.name]):
            if position is None:
                x = self.context.part(local.call.inputs[at], local.inputs[at]).detach()
                operands[at] = typed(x, types[at] if types[at:] else types[0])
        return operands

    def _local(self, operator: PlannedOperator) -> Local | None:
        if (call := self._matched.calls.get(operator.node.name)) is None:
            return None
        paired = enumerate(self._matched.operands[operator.node.name])
        layouts = [(at, operator.reads[n].layout) for at, n in paired if n is not None]
        layouts = layouts[:1] if operator.is_ring else layouts  # its keys lie as its queries do
        layouts += enumerate(operator.outputs, len(call.inputs))
        local = self._on_shards(call, strategy_for(call, layouts, operator.strategy))
        return replace(local, is_ring=operator.is_ring)

    def _on_shards(self, call: Call, strategy: Layout) -> Local:
        info, rule, share = call.info, call.info.rule, self.context.ranks.share
        ins = [share(x, *rule.input_layouts(i, [strategy])) for i, x in enumerate(info.inputs)]
        outs = [share(x, *rule.output_layouts(i, [strategy])) for i, x in enumerate(info.outputs)]
        return Local(call, strategy, ins, outs, self.context)


def row_dimension(type: str, position: int, rank: int) -> int | None:
    """Where an operand of the output head, of the loss or of anything between has its rows."""
    if position == 1 and type in ("MatMul", "CrossEntropy"):
        return None if type == "MatMul" else rank - 1
    return rank - 2 if rank > 1 else None


def _on_rows(local: Local, rows: slice) -> Local:
    def fewer(share: Share, position: int) -> Share:
        dimension = row_dimension(local.info.type, position, len(share))
        return [each[rows] if at == dimension else each for at, each in enumerate(share)]

    inputs = [fewer(share, position) for position, share in enumerate(local.inputs)]
    return replace(local, inputs=inputs, outputs=[fewer(share, 0) for share in local.outputs])

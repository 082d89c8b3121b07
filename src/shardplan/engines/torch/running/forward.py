"""The sharded module's `forward`: it checks a call, lowers it once, and runs that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map

from shardplan.engines.sizes import input_names
from shardplan.engines.torch.calls.agreement import share_advice
from shardplan.engines.torch.calls.binding import Binding
from shardplan.engines.torch.calls.stand_in import settings_of
from shardplan.engines.torch.running.autograd import WorkingCopies, run_call
from shardplan.engines.torch.running.compiled import Whole, run_whole
from shardplan.engines.torch.running.pipeline import outputs_of_stages
from shardplan.engines.torch.running.program import Program
from shardplan.engines.torch.running.runtime import Call, Runtime
from shardplan.engines.torch.shards.ranks import lengths, unobserved
from shardplan.errors import ShardplanError, unknown
from shardplan.graph.recomputation import logits
from shardplan.importers.tracing.values import Value
from shardplan.layout.layout import at_end
from shardplan.sizes import Dynamic


class Forward:
    """An object that takes the place of the module's `forward` method."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._working, self._wholes = runtime, WorkingCopies(), list[Whole]()
        self.__signature__ = runtime.calls.signature
        with unobserved():  # a compiled call can count only in a tensor
            self._seed = torch.tensor(runtime.seed)

    def __call__(self, *given: Any, **keywords: Any) -> Any:
        runtime, size = self.runtime, None
        arguments: Sequence[Any] = given
        if runtime.padding:
            arguments, keywords, size = runtime.padding.padded(arguments, keywords)
        if torch.compiler.is_dynamo_compiling() and runtime.execution.pipeline.count == 1:
            outputs = self._compiled(arguments, keywords)
        else:
            outputs = self._eager(arguments, keywords)
        return runtime.padding.trimmed(outputs, size) if runtime.padding and size else outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _eager(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        runtime, ranks = self.runtime, self.runtime.ranks
        call, wanted, programs = self._prepared(arguments, keywords)
        try:
            with torch.autocast(ranks.device.type, enabled=False):
                if runtime.execution.pipeline.count > 1:
                    shards, layouts = outputs_of_stages(runtime, programs, call)
                else:
                    shards = run_call(
                        runtime, programs[0], call, runtime.parameters(), self._working
                    )
                    layouts = programs[0].layouts
        finally:
            runtime.note_buffers()
        laid_out = zip(wanted, shards, layouts, strict=True)
        outputs = {value: ranks.dtensor(x, value.shape, layout) for value, x, layout in laid_out}
        return call.binding.traced.returned(map(outputs.get, call.binding.traced.outputs))

    def _prepared(
        self, arguments: Sequence[Any], keywords: dict[str, Any], is_compiled: bool = False
    ) -> tuple[Call, tuple[Value, ...], list[Program]]:
        runtime, stages = self.runtime, self.runtime.execution.pipeline.schedule.stages
        learners = runtime.learners(runtime.parameters())
        if stages > 1 and learners:
            raise ShardplanError(
                f"a plan with {stages} stages trains through sp.forward_backward(model, ...), which"
                " takes a step's whole batch; call the module itself only under torch.no_grad()"
            )
        named = runtime.calls.named(arguments, keywords)
        call = runtime.call(*runtime.checked(named, lambda: runtime.bound(arguments, keywords)))
        wanted = self._wanted(call.binding, bool(learners))
        # The compiler fails on a DTensor that could get a gradient and gets none.
        if is_compiled and learners and (loss := call.binding.named_loss):
            wanted = (loss,)
        return call, wanted, runtime.programs(call, learners, wanted, accumulates=False)

    def _wanted(self, binding: Binding, trains: bool) -> tuple[Value, ...]:
        """All the outputs, but for logits that a loss in chunks never has all of."""
        outputs, graph = tuple(dict.fromkeys(binding.traced.outputs)), binding.graph
        if not (
            trains
            and self.runtime.execution.loss_chunks > 1
            and graph.nodes[-1].name in binding.operators
        ):
            return outputs
        chain = logits(graph)
        return tuple(
            x for x in outputs if binding.read_beyond_the_plan([x])[0].keys().isdisjoint(chain)
        )

    def _compiled(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The compiler traces this. Its guards then stand for the checks of each eager call."""
        module = self.runtime.module
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)]
        for x in tensors:
            torch._dynamo.mark_static(x)
        others = tree_map(lambda x: ... if isinstance(x, Tensor) else x, (arguments, keywords))
        number, order, places, is_random = _for_the_compiler(
            self, settings_of(module), others, *tensors
        )
        seed = self._seed.add_(1).clone() if is_random else self._seed
        tensors = [tensors[at] for at in order]
        outputs = run_whole(
            number, seed, list(module.parameters()), list(module.buffers()), tensors
        )
        returned = self._wholes[places[0]].binding.traced.returned
        return returned([None if at is None else outputs[at] for at in places[1:]])

    def whole_for(self, others: Any, tensors: Sequence[Tensor]) -> Any:
        """Lower a call for the compiler, whose tensors' places in `others` hold an ellipsis."""
        given = iter(tensors := [x.view_as(x) for x in tensors])
        arguments, keywords = tree_map(lambda x: next(given) if x is ... else x, others)
        call, wanted, (program,) = self._prepared(arguments, keywords, is_compiled=True)
        self._wholes.append(whole := Whole(self.runtime, program, call, wanted))
        in_order = self.runtime.bound(arguments, keywords)[1]
        order = tuple(list(map(id, tensors)).index(id(x)) for x in in_order)
        places = (wanted.index(x) if x in wanted else None for x in call.binding.traced.outputs)
        return whole.number, order, (len(self._wholes) - 1, *places), program.is_random

    def from_share(self, name: str, share: Tensor) -> DTensor:
        """Make an input from the part of it that `plan.share(name, rank)` gives this rank."""
        execution, ranks = self.runtime.execution, self.runtime.ranks
        if name not in input_names(graph := execution.graph):
            raise unknown("input", name, input_names(graph))
        if execution.pipeline.count > 1:
            raise ShardplanError(f"every stage of a pipeline takes all of {name}; pass it whole")
        layout, whole = execution.tensors[name].copies["source"], graph.tensors[name].shape
        counts = zip(whole, share.shape, layout.splits(len(whole), ranks.sizes), strict=False)
        shape = tuple(n * count if isinstance(size, Dynamic) else size for size, n, count in counts)
        if len(shape) != len(whole) or share.shape != lengths(ranks.share(shape, layout)):
            wanted = lengths(ranks.share(at_end(whole), layout))
            raise ShardplanError(
                f"this rank's share of {name} has shape {wanted}, not {tuple(share.shape)};"
                f" {share_advice(name)}"
            )
        return ranks.dtensor(share.to(ranks.device), shape, layout)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _for_the_compiler(forward: Forward, settings: object, others: Any, *tensors: Tensor) -> Any:
    """The compiler calls this once, on real tensors, and again when any of `settings` changes."""
    with torch._guards.tracing(None):  # the lowering has fake tensors of its own
        return forward.whole_for(others, tensors)

"""A traced call of a module, bound to a plan's operators, or refused before anything runs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.utils._pytree import tree_leaves

from shardplan.engines.matching import Match, match
from shardplan.engines.torch.kernels import KERNELS
from shardplan.errors import ShardplanError, first_few, warn
from shardplan.graph.graph import Graph
from shardplan.graph.usage import with_gradients
from shardplan.importers.torch.exported import Traced
from shardplan.importers.tracing.assembly import planned_outputs
from shardplan.importers.tracing.rewrites.views import uncast
from shardplan.importers.tracing.values import Call, Origin, Value
from shardplan.layout.layout import Layout, Placement
from shardplan.result.execution_plan import ExecutionPlan, Read


@dataclass(frozen=True, eq=False)
class Binding:
    """`graph` is the plan's, at this call's sizes."""

    graph: Graph
    traced: Traced
    matched: Match
    operators: set[str]  # those that this call runs
    outputs: dict[Value, str]  # the plan's names for those that it has

    @property
    def named_loss(self) -> Value | None:
        """The output that the module calls its loss, if there is one."""
        made = self.traced.returned(self.traced.outputs)
        loss = made.get("loss") if isinstance(made, Mapping) else getattr(made, "loss", None)
        return loss if isinstance(loss, Value) else None

    def read_of(self, output: Value, execution: ExecutionPlan) -> Read | None:
        """Return the last stage's read of an output, if the plan has it. Logits are the loss's."""
        if (name := self.outputs.get(output)) is None:
            return None
        return (
            execution.outputs.get(name) or execution.operators[self.graph.nodes[-1].name].reads[0]
        )

    def read_beyond_the_plan(
        self, outputs: Sequence[Value]
    ) -> tuple[dict[str, Value], list[Value]]:
        """Return the results that something outside it reads, and what is read twice out there."""
        readings, results = self.readings(outputs)
        exposed = {results[each]: each for each in readings if each in results}
        return exposed, [value for value, count in readings.items() if count > 1]

    def readings(self, outputs: Sequence[Value]) -> tuple[Counter[Value], dict[Value, str]]:
        """Return how often each value is read outside the plan, and the plan's results."""
        sources, values = _sources(self.graph), self.matched.values
        results = {value: name for name, value in values.items() if name not in sources}
        others = [x for x in (*outputs, *self.traced.written.values()) if x not in self.outputs]
        return _readings([*others, *_left_out(self.matched, self.graph)], results), results


def bind(execution: ExecutionPlan, graph: Graph, traced: Traced) -> Binding:
    """A plan that ends in a training loss also runs up to the logits, or with more in its loss."""
    values, names, last = planned_outputs(traced.outputs), graph.outputs, graph.nodes[-1]
    if last.info.attributes.get("training_only") and len(names) == 1 and values:
        loss = next(filter(None, map(cross_entropy_in, values)), None)
        values, names = ([loss], names) if loss else (values[:1], [last.inputs[0]])
    matched = match(graph, names, values)
    returned = {uncast(each): each for each in traced.outputs} | {x: x for x in traced.outputs}
    outputs = {returned[x]: name for x, name in zip(values, names, strict=True) if x in returned}
    needed, operators = set(names), set()
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.inputs)
            operators.add(node.name)
    binding = Binding(graph, traced, matched, operators, outputs)
    _check_runnable(binding, is_pipeline=execution.pipeline.count > 1)
    _warn_of_frozen_readings(binding, execution.trained)
    return binding


def _warn_of_frozen_readings(binding: Binding, trained: set[str]) -> None:
    """A parameter that the plan gives no gradient is frozen, though a call may read it beyond."""
    readings, _ = binding.readings(binding.traced.outputs)
    read = trained.intersection(each.name for each in readings if each.parameter)
    if frozen := read and read - with_gradients(binding.graph, trained):
        warn(
            f"this call reads {first_few(sorted(frozen))}, which no gradient reaches in the plan,"
            " so they are frozen; to train them, plan from_torch of this call"
        )


def cross_entropy_in(loss: Value) -> Value | None:
    """Find the cross-entropy in a loss that scales it, or adds others to it."""
    if loss.type in ("Add", "Mul", "Div", "Cast") and not loss.shape:
        return next(filter(None, map(cross_entropy_in, loss.inputs)), None)
    return loss if loss.type == "CrossEntropy" else None


def _sources(graph: Graph) -> set[str]:
    return graph.tensors.keys() - {name for node in graph.nodes for name in node.results}


def values_in(structure: object) -> Iterator[Value]:
    """Yield the values in nested arguments."""
    return (each for each in tree_leaves(structure) if isinstance(each, Value))


def _left_out(matched: Match, graph: Graph) -> Iterator[Value]:
    """Return what the plan's operators read that isn't another's result."""
    for name, call in matched.calls.items():
        paired = zip(matched.operands[name], call.inputs, strict=True)
        yield from (value for position, value in paired if position is None)
        exact = {key: each for key, each in call.exact.items() if key != "choices"}
        yield from (each for each in values_in(exact) if each not in call.inputs)
    yield from (x for calls in matched.dropouts.values() for call in calls for x in call.inputs[1:])
    sources = (matched.values[name] for name in sorted(_sources(graph) & matched.values.keys()))
    yield from (each for each in sources if not each.parameter)


def _readings(values: Sequence[Value], ends: dict[Value, str]) -> Counter[Value]:
    """Return how often each of these is read, and each value that they are made from."""
    readings, waiting = Counter[Value](), list(values)
    while waiting:
        readings[value := waiting.pop()] += 1
        if readings[value] == 1 and value not in ends and value.same_as:
            waiting.append(value.same_as)
        elif readings[value] == 1 and value not in ends:
            waiting += value.inputs
            waiting += values_in([value.maker, value.call and dict(value.call.exact)])
    return readings


def _why_not(call: Call) -> str | None:
    if "original" in call.exact or call.info.type in KERNELS:
        return call.exact.get("refused")
    return f"{call.info.type} has no kernel"


def _check_runnable(binding: Binding, is_pipeline: bool) -> None:
    traced, matched = binding.traced, binding.matched
    readings, results = binding.readings(traced.outputs)
    others = [each for each in readings if each not in results]
    calls = [*matched.calls.items(), *((x.call.scope or x.type, x.call) for x in others if x.call)]
    refused = [f"{name} ({why})" for name, call in calls if (why := _why_not(call))]
    refused += [f"{x.name} (changed in place)" for x in traced.written if x.parameter]
    refused += [f"{name} (complex, where the caller sees it)" for name in traced.complex]
    refused += ["experts that the plan lacks" for x in others if x.type == "Dispatch"]
    if is_pipeline:
        live = (old for old, new in traced.written.items() if new.origin == Origin.LIVE)
        refused += [f"{x.name} (changed in place, in a pipeline)" for x in live]
        refused += [
            f"{x.name} (read beyond the plan, in a pipeline)" for x in others if x.parameter
        ]
    if refused:
        raise ShardplanError(
            f"to_torch can't run {first_few(list(dict.fromkeys(refused)), 6)}; write that part with"
            " other operators"
        )


def strategy_for(call: Call, operands: Sequence[tuple[int, Layout]], planned: Layout) -> Layout:
    """Return the plan's strategy in the call's own factors, read from its operands' layouts."""
    rule = call.info.rule

    def placement(axis: int) -> Placement:
        for operand, layout in operands:
            dimension, blocks = layout[axis]
            for factor, (dim, start) in rule.places[operand].items():
                if dim == dimension and start <= blocks < start * rule.sizes[factor]:
                    return factor, blocks // start
        return planned[axis]

    return Layout(map(placement, range(len(planned))))

"""Record what runs on fake shards as one FX graph, with each node in a phase of the step."""

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import takewhile
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx

from shardplan.engines.torch.lowering.markers import with_seed
from shardplan.engines.torch.lowering.repeats import Repeats
from shardplan.engines.torch.shards.ranks import number_for, unobserved

_ATEN = torch.ops.aten
_COPIES_NOTHING = (_ATEN.detach.default, _ATEN.alias.default)
# A compiler can give a seed only to an operator that writes nothing in place.
_DECOMPOSED = {_ATEN.bernoulli_.float: lambda x, p=0.5: x.copy_(_ATEN.bernoulli.p(x, p))}

# An input is a `master`, an `accumulator`, an `argument`, a `received` activation, the `tangent` of
# something that is sent or returned, or the `seed`. A result is an `output`, something `sent`, or
# the `gradient` of an input. The second part says which.
Key = tuple[str, Hashable]
SEED: Key = "seed", None


class Phase(IntEnum):
    """A step may run them apart, or leave some out, but always in this order."""

    INPUT = 0
    UPDATE = 1  # of the weights' working copies, once a step
    FORWARD = 2
    BACKWARD = 3  # all that the activations' gradients need
    WEIGHTS = 4  # the rest of the weights' gradients, which some schedules put off
    REDUCE = 5  # of the accumulated gradients, once a step
    WIDEN = 6  # the finished gradients, to the parameters' own type


class Spec(NamedTuple):
    """What a graph takes a tensor to be."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "Spec":
        """Describe a tensor."""
        return cls(tuple(x.shape), x.dtype, x.device)

    def empty(self) -> Tensor:
        """Make such a tensor."""
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


@dataclass(eq=False)
class Recorded:
    """`phases` has the nodes in running order. Inputs and results have keys of the recorder's."""

    phases: dict[fx.Node, Phase] = field(default_factory=dict)
    inputs: dict[Key, fx.Node] = field(default_factory=dict)
    specs: dict[Key, Spec] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    results: dict[Key, fx.Node] = field(default_factory=dict)
    # For a gradient that travels in a bucket, the node that it set out from.
    origins: dict[Key, fx.Node] = field(default_factory=dict)
    landings: list[list[Key]] = field(default_factory=list)  # gradients that are ready together
    sums: set[fx.Node] = field(default_factory=set)  # of two terms of a gradient

    def leave_unawaited(self, key: Key) -> None:
        """If a result is only a view of what a collective gives, drop the wait for that."""
        node = self.results[key]
        while node.target is _ATEN.view.default and len(node.all_input_nodes[0].users) == 1:
            node = node.all_input_nodes[0]
        if node.target is torch.ops._c10d_functional.wait_tensor.default:
            node.replace_all_uses_with(node.all_input_nodes[0])
            node.graph.erase_node(node)
            del self.phases[node]


class Recording:
    """What the code that is being recorded says about its graph."""

    def __init__(self) -> None:
        mode: Any = get_proxy_mode()
        self.tracer, self._phase, self.recorded = mode.tracer, Phase.FORWARD, Recorded()
        self._inputs: dict[Key, Tensor] = {}
        self._salts: dict[fx.Node, int] = {}
        self._claims: dict[fx.Node, list[tuple[Any, Any]]] = {}  # spans of each one's memory

    def input(self, key: Key, spec: Spec) -> Tensor:
        """Return the tensor that will be passed under this key."""
        if key not in self._inputs:
            with self.phase(Phase.INPUT):
                self._inputs[key] = spec.empty()
            self.recorded.inputs[key], self.recorded.specs[key] = self.node(self._inputs[key]), spec
        return self._inputs[key]

    def result(self, key: Key, x: Tensor, origin: Tensor | None = None) -> None:
        """Have the graph give a tensor under this key. A gradient gets memory of its own."""
        if key[0] == "gradient" and not self._claim(x):
            x = x.clone()
        self.recorded.results[key] = self.node(x.view_as(x))
        if origin is not None:
            self.recorded.origins[key] = self.node(origin)

    def _claim(self, x: Tensor) -> bool:
        """Take a contiguous tensor's memory, unless a tangent or another gradient has it."""
        span = x.storage_offset(), x.storage_offset() + x.numel()
        tangents = {node for key, node in self.recorded.inputs.items() if key[0] == "tangent"}
        owners = list(self._owners(self.node(x)))
        taken = (each for owner in owners for each in self._claims.get(owner, ()))
        if not tangents.isdisjoint(owners) or any(a < span[1] and span[0] < b for a, b in taken):
            return False
        for owner in owners:
            self._claims.setdefault(owner, []).append(span)
        return True

    def _owners(self, node: fx.Node) -> Iterator[fx.Node]:
        """The nodes whose memory it may share. A sum that loses a term is its other term."""
        if _is_view(node):
            yield from self._owners(node.all_input_nodes[0])
            return
        yield node
        if node in self.recorded.sums:
            for term in node.all_input_nodes:
                yield from self._owners(term)

    def sum(self, total: Tensor | None, term: Tensor) -> Tensor:
        """Add a term of a gradient. If the caller gives either no gradient, nothing is added."""
        if total is None:
            return term
        self.recorded.sums.add(self.node(total := total + term))
        return total

    def node(self, x: Tensor) -> fx.Node:
        """Return the node that makes a tensor."""
        node: fx.Node = get_proxy_slot(x, self.tracer).proxy.node
        return node

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """What is recorded inside is in this phase, unless an earlier one turns out to need it."""
        self._close()
        outer, self._phase = self._phase, phase
        yield
        self._close()
        self._phase = outer

    @contextmanager
    def random(self, salt: int) -> Iterator[None]:
        """Each random operator inside is seeded by the call's seed, this salt and its own place."""
        self.input(SEED, Spec((), torch.int64, torch.device("cpu")))
        before = next(iter(reversed(self.tracer.graph.nodes)))
        yield
        made = takewhile(lambda node: node is not before, reversed(self.tracer.graph.nodes))
        for number, node in enumerate(filter(lambda node: is_random(node.target), made)):
            self._salts.setdefault(node, number_for(salt, number))

    def _close(self) -> None:
        phases = self.recorded.phases
        for node in takewhile(lambda n: n not in phases, reversed(self.tracer.graph.nodes)):
            phases[node] = self._phase

    def finished(self, module: fx.GraphModule) -> Recorded:
        """Drop what does nothing, and move each node to the first phase that needs it."""
        recorded, graph = self.recorded, self.tracer.graph
        for node, salt in self._salts.items():
            node.args, node.target = (
                (recorded.inputs[SEED], salt, cast(Any, node.target), *node.args),
                with_seed,
            )
        named = {*recorded.inputs.values(), *recorded.results.values(), *recorded.origins.values()}
        for node in reversed(graph.nodes):
            phase = recorded.phases.get(node, self._phase)
            if node.op == "get_attr":
                recorded.constants[node.name], phase = getattr(module, node.target), Phase.INPUT
            elif node not in named and _does_nothing(node):
                node.replace_all_uses_with(node.args[0])
            if not (node.users or node in named or phase == Phase.INPUT or _has_effect(node)):
                graph.erase_node(node)
            elif phase != Phase.INPUT:
                phase = min([phase, *(recorded.phases[user] for user in node.users)])
            recorded.phases[node] = phase
        recorded.phases = {n: recorded.phases[n] for n in graph.nodes if n.op != "output"}
        return recorded


def record(step: Callable[[Recording], None]) -> Recorded:
    """Run a step on fake tensors. Only what it makes itself has gradients enabled."""
    recordings = []

    def recorded_step() -> None:
        recordings.append(Recording())
        with Repeats(recordings[0].tracer, detect_fake_mode()):
            step(recordings[0])

    traced = make_fx(recorded_step, _DECOMPOSED, "fake", _allow_non_fake_inputs=True)
    with unobserved(), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        module = traced()
    return recordings[0].finished(module)


def is_random(function: Any) -> bool:
    """Say whether an operator may be random. Only torch's own can say that they are not."""
    is_tagged = getattr(function, "namespace", "aten") in ("aten", "_c10d_functional", "shardplan")
    return not is_tagged or torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return node.target is _ATEN._unsafe_view.default or getattr(node.target, "is_view", False)


def _does_nothing(node: fx.Node) -> bool:
    if node.target in (_ATEN.view.default, _ATEN.expand.default):
        shapes = [getattr(each.meta.get("val"), "shape", None) for each in (node, node.args[0])]  # type: ignore[union-attr]
        return shapes[0] is not None and str(shapes[0]) == str(shapes[1])
    return node.target in _COPIES_NOTHING


def _has_effect(node: fx.Node) -> bool:
    """A collective stays even if this rank doesn't read its result, since others wait for it."""
    if node.op == "output":
        return True
    schema = getattr(node.target, "_schema", None)
    is_pure = getattr(node.target, "namespace", "aten") in ("aten", "shardplan")
    return not is_pure or bool(schema and schema.is_mutable) or node.target is with_seed

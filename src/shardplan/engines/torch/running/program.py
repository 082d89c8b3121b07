"""A lowered chunk, and the pieces of it that run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from shardplan.engines.torch.lowering.chunk import Lowered
from shardplan.engines.torch.lowering.pieces import Code, Piece, Store, in_phases, lasting, without
from shardplan.engines.torch.lowering.recording import SEED, Key, Phase, Recorded

# What `torch.compile` applies to a function, with the caller's own settings.
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Missing = frozenset[Key]  # the outputs that get no gradient


class Program:
    """Each piece is made when it is first asked for."""

    def __init__(self, lowered: Lowered) -> None:
        self.recorded, self.layouts = lowered
        self.is_random = SEED in self.recorded.inputs
        self.working_copies = [node.name for node in lasting(self.recorded)]
        self.without, self.piece = cache(self._without), cache(self._piece)
        self.landings, self._compiled = cache(self._landings), cache(_compiled)

    def keys(self, kind: str) -> list[Key]:
        """List the inputs of one kind."""
        return [key for key in self.recorded.inputs if key[0] == kind]

    def store(self, given: Mapping[Key, Any]) -> Store:
        """Put some inputs under their nodes' names. Those that it doesn't read are left out."""
        inputs = self.recorded.inputs
        return {inputs[key].name: x for key, x in given.items() if key in inputs}

    def run(
        self,
        store: Store,
        first: Phase,
        last: Phase,
        missing: Missing = frozenset(),
        compiler: Compiler | None = None,
    ) -> None:
        """Run some phases."""
        piece = self.piece(first, last, missing)
        piece.run(store, compiler and self._compiled(piece, compiler))

    def results(self, store: Store, kind: str) -> dict[Any, Any]:
        """Take out those of one kind that are ready, by the second part of their keys."""
        named = ((key, node.name) for key, node in self.recorded.results.items() if key[0] == kind)
        return {key[1]: store.pop(name) for key, name in named if name in store}

    def _without(self, missing: Missing) -> Recorded:
        return without(self.recorded, missing)

    def _piece(self, first: Phase, last: Phase, missing: Missing) -> Piece:
        return in_phases(self.without(missing), first, last)

    def _landings(self, missing: Missing) -> list[Piece]:
        """Cut the whole backward pass after each group of gradients."""
        recorded = self.without(missing)
        nodes = [node for node, phase in recorded.phases.items() if phase > Phase.FORWARD]
        places, later = {node: at for at, node in enumerate(nodes)}, set(nodes)
        pieces, start = [], 0
        for number, keys in enumerate(recorded.landings, 1):
            ready = (places[recorded.results[key]] + 1 for key in keys if key in recorded.results)
            end = len(nodes) if number == len(recorded.landings) else max([start, *ready])
            later.difference_update(nodes[start:end])
            pieces.append(Piece(recorded, nodes[start:end], later))
            start = end
        return pieces


@contextmanager
def reading_sizes() -> Iterator[None]:
    """Let a compiler trace code that reads sizes from tensors, as experts' all-to-alls do.

    Its first pass sees only one call's results, and must not look for those sizes among them.
    """
    mode: Any = detect_fake_mode()
    with ExitStack() as stack:
        if mode and mode.shape_env:
            mode.allow_scalar_outputs = True
            if not get_proxy_mode():
                stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def _compiled(piece: Piece, compiler: Compiler) -> Code:
    """The compiler takes the piece as one call, since its code is a graph already.

    The call is made from code of its own, because compiled forms are kept by their code.
    """

    code = piece.code

    def whole(*values: Any) -> Any:
        with reading_sizes():
            return code(list(values))

    graph = fx.Graph()
    values = tuple(graph.placeholder(name) for name in piece.reads)
    graph.output(graph.call_function(torch.compiler.allow_in_graph(whole), values))
    compiled = compiler(fx.GraphModule({}, graph).forward)
    return lambda values: compiled(*values)

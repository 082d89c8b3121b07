"""Where each table of a step applies: over which nodes and, for memory, at which moments."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardplan.graph.layers import Block
from shardplan.graph.parts import Node
from shardplan.request.request import Request
from shardplan.solver.problem import Indices
from shardplan.step import lifetimes
from shardplan.step.keys import (
    CostKey,
    EngineBuffers,
    Extra,
    OnTensor,
    Statistics,
    UseKey,
    Workspace,
)
from shardplan.step.kinds import Kinds, OperatorKind, Port
from shardplan.step.lifetimes import IN_CHUNKS, Birth, Reading
from shardplan.step.nodes import Nodes, TensorNodes
from shardplan.step.operator_work import kept_bytes, workspace_bytes
from shardplan.step.timeline import Timeline


@dataclass(frozen=True)
class Places:
    """For each table, a row for each place where it applies.

    A row of `costs` is an owner, then the table's nodes. A row of `uses` is an owner, the first
    moment and the one after the last, then the nodes. An owner is a number in `owners`, which has
    the blocks that need the place: a pipeline stage takes the rows of its own blocks.
    """

    costs: dict[CostKey, Indices]
    uses: dict[UseKey, Indices]
    owners: list[tuple[int, ...]]


class PlaceFinder:
    """Lists the rows of `Places`, operator by operator and then tensor by tensor."""

    def __init__(
        self, kinds: Kinds, nodes: Nodes, timeline: Timeline, blocks: Sequence[Block]
    ) -> None:
        self._kinds, self._nodes, self._blocks = kinds, nodes, blocks
        self._timeline, self._clock = timeline, timeline.clock
        self._costs: dict[CostKey, list[tuple[int, ...]]] = defaultdict(list)
        self._uses: dict[UseKey, list[tuple[int, ...]]] = defaultdict(list)

    def places(self, operators: Sequence[Node], request: Request) -> Places:
        """`operators` are the graph's, with the callers."""
        kinds, moments, profile = self._kinds, self._timeline.moments, request.profile
        keeps_statistics = [
            kind.usage.gradients and np.any(kept_bytes(kind, kind.info.whole, profile))
            for kind in kinds.operators
        ]
        has_workspace = [
            [
                np.any(workspace_bytes(kind, kind.info.whole, profile, backward=b))
                for b in (False, True)
            ]
            for kind in kinds.operators
        ]
        for index, kind in enumerate(kinds.of_operator):
            self._add_work(kind, self._nodes.of_operator[index])
            if keeps_statistics[kind]:
                self._add_statistics(kind, self._nodes.of_operator[index], moments[index])
            if any(has_workspace[kind]):
                self._add_workspace(kind, self._nodes.of_operator[index], moments[index])
        if request.backend:
            self._add_engine_buffers()
        producers = {name: index for index, node in enumerate(operators) for name in node.results}
        owners: dict[tuple[int, ...], int] = {(n,): n for n in range(len(self._blocks))}
        held_until: dict[str, int] = {}
        for name, tensor in self._nodes.of_tensor.items():
            owner = owners.setdefault(tensor.blocks, len(owners))
            self._add_traffic(tensor, owner)
            birth = None
            if (at := producers.get(name)) is not None:
                producer = kinds.operators[kinds.of_operator[at]]
                viewed = held_until[operators[at].inputs[0]] if producer.info.view else None
                birth = _birth(producer, moments[at], viewed)
            if not kinds.tensors[tensor.kind].fused:
                readings = self._timeline.readings[name]
                held_until[name] = self._add_memory(tensor, birth, readings, owner)
        return Places(
            {key: np.array(rows) for key, rows in self._costs.items()},
            {key: np.array(rows) for key, rows in self._uses.items()},
            list(owners),
        )

    def _add_work(self, kind: int, node: int) -> None:
        operator, block = self._kinds.operators[kind], self._nodes.block_of[node]
        self._costs[kind].append((block, node))
        if operator.reruns or operator.makes_logits:
            self._costs[Extra(kind)].append((block, node, self._nodes.switch_of(operator, node)))

    def _add_statistics(self, kind: int, node: int, moment: int) -> None:
        """They last from the operator's forward pass to its backward pass, unless it runs again."""
        reruns, block = self._kinds.operators[kind].reruns, self._nodes.block_of[node]
        life = moment, self._clock.backward(moment) + 1
        if not reruns:
            self._uses[Statistics(kind, "activations", ())].append((block, *life, node))
            return
        layer_end, switch = self._blocks[block].end, self._nodes.layer_switches[block]
        for memory, shares, *span in lifetimes.when_dropped(*life, reruns, layer_end, self._clock):
            self._uses[Statistics(kind, memory, shares)].append((block, *span, node, switch))

    def _add_workspace(self, kind: int, node: int, moment: int) -> None:
        block, backward = self._nodes.block_of[node], self._clock.backward(moment)
        self._uses[Workspace(kind, "forward")].append((block, moment, moment + 1, node))
        if self._kinds.operators[kind].usage.gradients:
            self._uses[Workspace(kind, "backward")].append((block, backward, backward + 1, node))

    def _add_engine_buffers(self) -> None:
        """The loss runs backward just after the turn."""
        node, end = self._nodes.of_operator[-1], self._clock.moments
        pairs = zip(self._kinds.of_operator, self._timeline.moments, strict=True)
        readers = (at for kind, at in pairs if self._kinds.operators[kind].parameter_elements)
        head = self._clock.backward(head_forward := max(readers, default=0))
        spans = {
            "step": (0, end),
            "layers": (0, head_forward + 1),
            "forward": (0, self._clock.turn + 2),
            "head": (head, head + 1),
            "backward": (head + 1, end - 1),
            "update": (end - 1, end),
        }
        for when, span in spans.items():
            self._uses[EngineBuffers(when)].append((self._nodes.block_of[node], *span, node))

    def _add_traffic(self, tensor: TensorNodes, owner: int) -> None:
        """A tensor's edges, a parameter's update, and the sum of several readers' gradients."""
        nodes, kind = self._nodes, self._kinds.tensors[tensor.kind]
        for placed in tensor.edges:
            edge, earlier, later = placed
            row = [nodes.block_of[later] if isinstance(edge.later, Port) else owner, earlier, later]
            if edge.reruns:
                row.append(nodes.layer_switches[nodes.recomputed_with(tensor, placed)])
            self._costs[OnTensor(tensor.kind, edge)].append(tuple(row))
        if kind.gradient and kind.storage:
            self._costs[OnTensor(tensor.kind, "source")].append((owner, tensor.copies["source"]))
        if (storage := kind.storage) and kind.readers:
            at_source = owner, tensor.copies["source"]
            if storage.weights_on_host or storage.state_on_host:
                self._costs[OnTensor(tensor.kind, "host")].append(at_source)
            if storage.updates_whole:
                self._costs[OnTensor(tensor.kind, "whole")].append(at_source)
        if kind.offloaded:
            switch = nodes.layer_switches[nodes.recomputed_with(tensor)]
            waiting = tensor.copies[kind.waiting_copy]
            self._costs[OnTensor(tensor.kind, "host")].append((owner, waiting, switch))
        if kind.gradient and "shared" in kind.copies:
            self._costs[OnTensor(tensor.kind, "shared")].append((owner, tensor.copies["shared"]))

    def _add_memory(
        self, tensor: TensorNodes, birth: Birth | None, readings: list[Reading], owner: int
    ) -> int:
        """Gives the moment until which the last copy before the readers' holds the buffer."""
        nodes, kind, clock = self._nodes, self._kinds.tensors[tensor.kind], self._clock
        values, held_until = lifetimes.value_spans(kind, birth, readings, clock)
        spans, block = [*values, *lifetimes.gradient_spans(kind, birth, readings, clock)], 0
        spans += lifetimes.staging_spans(kind, birth, readings, clock)
        if kind.dropped or any(reader.reruns for reader in kind.readers):
            block = nodes.recomputed_with(tensor)
            needed = max(map(clock.needed_until, readings), default=0)
            layer_end = self._blocks[block].end
            spans = list(lifetimes.with_recomputation(spans, kind, needed, layer_end, clock))
            if kind.offloaded:
                spans = list(lifetimes.with_offloading(spans, layer_end, clock))
        for holding, reading, start, end in spans:
            if start >= end:
                continue
            row = [nodes.block_of[reading.node] if reading else owner, start, end]
            for copy in filter(None, (holding.copied_from, holding.copy)):
                row.append(
                    reading.node if reading and isinstance(copy, Port) else tensor.copies[copy]
                )
            if kind.logits and nodes.loss_switch is not None:
                holding = holding._replace(shares=IN_CHUNKS)
                row.append(nodes.loss_switch)
            elif holding.shares:
                row.append(nodes.layer_switches[block])
            self._uses[OnTensor(tensor.kind, holding)].append(tuple(row))
        return held_until


def _birth(producer: OperatorKind, moment: int, viewed_until: int | None) -> Birth:
    """For a view, `viewed_until` says how long the tensor that it views holds their buffer."""
    info, usage = producer.info, producer.usage
    if usage.unfused:  # beside a bias's gradient, the other operand's is the result's own
        passes_on = any(info.passes_gradients_on(frozenset([at])) for at in usage.gradients)
    else:
        passes_on = not usage.fused_inputs and info.passes_gradients_on(usage.gradients)
    covered_until = 0 if viewed_until is None else max(moment + 1, viewed_until)
    return Birth(moment, usage.kept.output, covered_until, passes_on)

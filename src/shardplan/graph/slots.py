"""Where each operator's factors may be split, and what those places mean.

A slot is a place in a factor where splitting can start. A fused projection can split its heads only
if it knows that a later operator will cut its output in three. So such cuts spread along the graph,
by flood fill: from a factor to the dimensions of the tensors that have it, and from those to the
factors of their other operators. Roles (batch, heads, ...) spread the same way, from the first
input, from the factors that declare one, and last from the matmuls' weights. The first role to
reach a place stays.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

from shardplan.graph.batch import first_input
from shardplan.graph.graph import Graph
from shardplan.graph.linears import adapter_half
from shardplan.graph.parts import Node
from shardplan.hardware.dtypes import is_float
from shardplan.layout.arrangements import Slot

T = TypeVar("T")
# An operator's number, one of its factors, and a number of blocks in that factor.
_Place = tuple[int, int, int]

# The roles that tensor parallelism splits.
INNER_ROLES = ("heads", "features", "vocabulary")
# The operators that can expand a latent into heads, and where they take it.
_EXPANDED_INPUTS = {"MatMul": 0, "LatentAttention": 1}


class SlotMap:
    """The slots of every operator in a graph, with a role for each where one is known."""

    def __init__(self, graph: Graph, allow_uneven: bool = False) -> None:
        self._graph, self._allow_uneven = graph, allow_uneven
        self._operands: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for number, node in enumerate(graph.nodes):
            for operand, name in enumerate((*node.inputs, *node.results)):
                self._operands[name].append((number, operand))
        self._cuts: dict[int, list[Slot]] = defaultdict(list)
        self._spread_cuts()
        self._roles: dict[_Place, str] = {}
        self._role_visits: set[tuple[str, int, int]] = set()
        self._spread_roles()
        self._role_visits.clear()

    def slots(self, number: int) -> tuple[Slot, ...]:
        """An operator's own slots, and the cuts that have reached it."""
        rule = self._graph.nodes[number].info.rule
        declared = (rule.uneven if self._allow_uneven else rule).slots
        if number not in self._cuts:
            return declared
        return tuple(
            sorted([*declared, *self._cuts[number]], key=lambda s: (s.dimension, s.blocks))
        )

    def roles(self, number: int) -> tuple[str | None, ...]:
        """The role of each of an operator's slots."""
        return tuple([self._roles.get((number, s.dimension, s.blocks)) for s in self.slots(number)])

    def dimensions_with(self, role: str) -> dict[str, set[int]]:
        """For each tensor that has a role, the dimensions that hold it."""
        dimensions: dict[str, set[int]] = defaultdict(set)
        for (number, factor, _), its_role in self._roles.items():
            node = self._graph.nodes[number]
            operands = zip((*node.inputs, *node.results), node.info.rule.places, strict=True)
            for name, places in operands if its_role == role else ():
                if factor in places:
                    dimensions[name].add(places[factor][0])
        return dict(dimensions)

    def _places(self, tensor: str, dimension: int, blocks: int, whole: bool) -> Iterator[_Place]:
        """Yield where a place in a tensor falls in each operator, in `whole` factors if asked."""
        for number, operand in self._operands[tensor]:
            rule = self._graph.nodes[number].info.rule
            for factor, (its_dimension, start) in rule.places[operand].items():
                if its_dimension != dimension or blocks % start != 0:
                    continue
                inside, size = blocks // start, rule.sizes[factor]
                is_open = whole or rule.factors[factor].kind != "whole"
                if is_open and inside < size and size % inside == 0:
                    yield number, factor, inside

    def _flood(
        self, seed: _Place, label: T, labels: dict[_Place, T], visits: set[tuple[str, int, int]]
    ) -> None:
        """Label all that the seed reaches. A whole factor stops a cut, but lets a role through."""
        waiting = [seed]
        while waiting:
            place = number, factor, inside = waiting.pop()
            if place in labels:
                continue
            labels[place] = label
            node = self._graph.nodes[number]
            operands = zip((*node.inputs, *node.results), node.info.rule.places, strict=True)
            for name, places in operands:
                if factor in places:
                    visit = (name, places[factor][0], places[factor][1] * inside)
                    if visit not in visits:
                        visits.add(visit)
                        waiting.extend(self._places(*visit, whole=isinstance(label, str)))

    def _spread_cuts(self) -> None:
        last_resorts: dict[_Place, bool] = {}
        visits: set[tuple[str, int, int]] = set()
        for number, node in enumerate(self._graph.nodes):
            for factor, last_resort in _inner_factors(node):
                self._flood((number, factor, 1), last_resort, last_resorts, visits)
        for (number, factor, blocks), last_resort in last_resorts.items():
            if blocks > 1:
                self._cuts[number].append(Slot(factor, blocks, last_resort))

    def _assign(self, place: _Place, role: str) -> None:
        self._flood(place, role, self._roles, self._role_visits)

    def _spread_roles(self) -> None:
        graph = self._graph
        if first := first_input(graph):
            names = ["batch", "sequence"][: len(first.shape) - is_float(first.dtype)]
            roles = dict(enumerate(names or ["batch"]))
            readers = (graph.nodes[number].info.type for number, _ in self._operands[first.name])
            if len(first.shape) > 3 or any(type.startswith("Conv") for type in readers):
                roles = {0: "batch"}  # images and sound have channels, not a sequence
            elif is_float(first.dtype):
                roles.setdefault(len(first.shape) - 1, "hidden")
            for dimension, role in roles.items():
                for place in self._places(first.name, dimension, 1, whole=True):
                    self._assign(place, role)
        declared = [
            ((number, index, 1), factor.role)
            for number, node in enumerate(graph.nodes)
            for index, factor in enumerate(node.info.rule.factors)
            if factor.role and factor.size > 1
        ]
        for place, role in sorted(declared, key=lambda each: each[1] != "scores"):
            self._assign(place, role)  # heads that only make scores are none to split
        for name, tensor in graph.tensors.items():  # an adapter's rank is no feature to split
            if tensor.parameter and adapter_half(name) == "a" and len(tensor.shape) > 1:
                for place in self._places(name, len(tensor.shape) - 2, 1, whole=True):
                    self._assign(place, "rank")
        self._assign_latents()
        self._assign_logits()
        for number in range(len(graph.nodes)):
            self._assign_new_features(number)

    def _assign_latents(self) -> None:
        """Nor is a latent, which one matmul makes and, after a norm, another expands into heads."""
        nodes = self._graph.nodes
        makers = {name: node for node in nodes for name in node.results}
        for number, node in enumerate(nodes):
            position = _EXPANDED_INPUTS.get(node.info.type)
            norm = None if position is None else makers.get(node.inputs[position])
            if not (norm and norm.info.type == "RMSNorm" and "heads" in self.roles(number)):
                continue
            maker = makers.get(norm.inputs[0])
            while maker and maker.info.type in ("Split", "BiasAdd"):
                maker = makers.get(maker.inputs[0])
            if maker and maker.info.type == "MatMul":
                for name in (maker.name, norm.name):
                    for place in self._places(name, len(node.info.inputs[0]) - 1, 1, whole=True):
                        self._assign(place, "rank")

    def _assign_logits(self) -> None:
        """With no loss to say so, an output as wide as an embedding is long is a vocabulary."""
        graph = self._graph
        lengths = {node.info.inputs[0][:1] for node in graph.nodes if node.info.type == "Embedding"}
        for name in graph.outputs if lengths else ():
            if (shape := graph.tensors[name].shape)[-1:] in lengths:
                for place in self._places(name, len(shape) - 1, 1, whole=True):
                    self._assign(place, "vocabulary")

    def _assign_new_features(self, number: int) -> None:
        """A matmul with a weight either enters a block, making features, or leaves one."""
        rule = self._graph.nodes[number].info.rule
        slots = dict(zip(self.slots(number), self.roles(number), strict=True))
        summed = [role for s, role in slots.items() if rule.factors[s.dimension].kind == "summed"]
        for slot in rule.slots if summed else ():
            in_factor = [other for other in slots if other.dimension == slot.dimension]
            inputs = zip(rule.inputs, rule.places, strict=False)
            # A new factor is in one input only, which is the weight. A bias doesn't count.
            has_it = [slot.dimension in places and len(shape) > 1 for shape, places in inputs]
            is_new = sum(has_it) == 1 and not any(slots[other] for other in in_factor)
            if is_new and not self._has_batch(number, has_it.index(True), slots):
                best = next((cut for cut in in_factor[1:] if not cut.last_resort), in_factor[0])
                role = "hidden" if set(summed) & set(INNER_ROLES) else "features"
                self._assign((number, best.dimension, best.blocks), role)

    def _has_batch(self, number: int, operand: int, slots: dict[Slot, str | None]) -> bool:
        places = self._graph.nodes[number].info.rule.places[operand]
        return any(
            role in ("batch", "sequence") and s.dimension in places for s, role in slots.items()
        )


def _inner_factors(node: Node) -> Iterator[tuple[int, bool]]:
    """The factors that start inside a dimension, and whether splitting there is a last resort.

    It is for the innermost factor of a view's last dimension, which is usually a head's width.
    """
    rule = node.info.rule
    for slot in rule.slots:
        for operand, places in zip((*rule.inputs, *rule.outputs), rule.places, strict=True):
            if places.get(slot.dimension, (0, 1))[1] > 1:
                innermost = node.info.view and operand[-1][-1:] == (slot.dimension,)
                yield slot.dimension, slot.last_resort or innermost

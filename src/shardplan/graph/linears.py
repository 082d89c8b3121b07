"""A graph's linear layers: the weights that can take adapters, or be stored quantised."""

import re
from typing import NamedTuple

from shardplan.graph.graph import Graph
from shardplan.graph.parts import Node
from shardplan.operators.families.cached_attention import LatentAttention
from shardplan.operators.families.contraction import Contraction
from shardplan.operators.families.convolution import Conv
from shardplan.operators.families.experts import Experts
from shardplan.operators.families.grouped_matmul import is_unsplit_grouped_matmul
from shardplan.operators.families.routing import Dispatch, Router

# As PEFT and torchtune name the two halves of an adapter.
_ADAPTER = re.compile(r"(?:^|\.)lora_([ab])\.", re.IGNORECASE)


class Linear(NamedTuple):
    """A matmul whose weight is the input at `position`, and has its inputs along `depth`."""

    node: Node
    position: int
    depth: int
    is_head: bool = False
    is_router: bool = False

    @property
    def weight(self) -> str:
        """The weight's name."""
        return self.node.inputs[self.position]

    @property
    def module(self) -> str:
        """The layer's name."""
        return self.weight.removesuffix(".weight")

    @property
    def layer(self) -> str:
        """The same, even for a tied head, whose weight has the embedding's name."""
        return self.node.name if self.is_head else self.module

    @property
    def is_stack(self) -> bool:
        """Whether its weight holds several matrices, as that of a layer's experts does."""
        return len(self.node.info.inputs[self.position]) > 2


def adapter_half(parameter: str) -> str | None:
    """`a` for the half that goes down to the rank, and `b` for the one that comes back up."""
    return match[1].lower() if (match := _ADAPTER.search(parameter)) else None


def linears(graph: Graph) -> list[Linear]:
    """In running order, without adapters. The head is the last, in a model with ids or labels."""
    routers = _routers(graph)
    layers = [
        Linear(node, *place, is_router=node.name in routers)
        for node in graph.nodes
        for place in _weights(graph, node)
        if not adapter_half(node.inputs[place[0]])
    ]
    if layers and any(node.info.type in ("Embedding", "CrossEntropy") for node in graph.nodes):
        layers[-1] = layers[-1]._replace(is_head=True)
    return layers


def _routers(graph: Graph) -> set[str]:
    """The matmuls whose results choose experts: the nearest ones behind each choice."""
    makers = {name: node for node in graph.nodes for name in node.results}
    waiting: list[str] = []
    for node in graph.nodes:
        if isinstance(node.info, Router):
            waiting += node.inputs
        elif isinstance(node.info, Dispatch | Experts):
            waiting += node.inputs[1:3]
        elif is_unsplit_grouped_matmul(node.info):
            waiting.append(node.inputs[2])
    routers = set()
    while waiting:
        if maker := makers.pop(waiting.pop(), None):
            if isinstance(maker.info, Contraction):
                routers.add(maker.name)
            else:
                waiting += maker.inputs
    return routers


def _weights(graph: Graph, node: Node) -> list[tuple[int, int]]:
    """List each weight's position among the inputs, and the dimension that is summed over."""
    info, is_parameter = node.info, [graph.tensors[name].parameter for name in node.inputs]
    if not any(is_parameter):
        return []
    places = []
    if isinstance(info, Experts):
        places = [(at, 2 if info.transpose_b else 1) for at in (3, 4)]
    elif isinstance(info, LatentAttention):
        places = [(3, 1)]
    elif is_unsplit_grouped_matmul(info):
        places = [(1, 1)]
    elif isinstance(info, Contraction) and not isinstance(info, Conv) and len(node.inputs) > 1:
        first, second = info.multiplied
        if is_parameter[first] != is_parameter[second]:
            position = first if is_parameter[first] else second
            depths = sorted(info.rule.places[position][f][0] for f in info.matmul_factors()[2])
            places = [(position, depth) for depth in depths[:1]]
    return [(at, depth) for at, depth in places if is_parameter[at] and len(info.inputs[at]) > 1]

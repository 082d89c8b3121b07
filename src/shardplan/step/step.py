"""One step of a graph as the structure of a solver's problem.

The structure is the same on every mesh, so it is built once for a request, in three parts:

1. `Kinds` sorts operators and tensors into kinds. Repeated layers have the same ones.
2. `Nodes` has a decision for each operator, each copy of a tensor and each layer's recomputation.
3. `Places` says over which nodes, and at which moments, each table of time or memory applies.

`shardplan.cost` then fills in the tables for one mesh: one for each kind, wherever it occurs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardplan.graph.graph import Graph
from shardplan.graph.layers import Block, blocks
from shardplan.graph.recomputation import Modes
from shardplan.graph.slots import SlotMap
from shardplan.graph.usage import fused_tensors, with_gradients
from shardplan.hardware.collectives import Routing
from shardplan.operators.families.grouped_matmul import GroupedMatMul
from shardplan.operators.families.routing import Combine, Dispatch
from shardplan.request.engine import Engine
from shardplan.request.parameters import trained
from shardplan.request.pins import Pins
from shardplan.request.precision import Storage
from shardplan.request.profiles import Profile
from shardplan.request.request import Request
from shardplan.step.classify import Classifier, with_callers
from shardplan.step.kinds import Edge, Kinds, RedistributionKind, TensorKind
from shardplan.step.lifetimes import Clock
from shardplan.step.nodes import Nodes
from shardplan.step.places import PlaceFinder, Places
from shardplan.step.pools import Pools
from shardplan.step.timeline import prefetching, timeline_of


@dataclass(frozen=True, eq=False)
class Step:
    """With `micro_batches`, the kinds have the size of one, and the graph is still the whole."""

    graph: Graph
    request: Request
    pins: Pins
    slot_map: SlotMap
    blocks: Sequence[Block]  # its layers, and what comes before and after them
    clock: Clock
    kinds: Kinds
    nodes: Nodes
    places: Places
    pools: Pools
    micro_batches: int = 1

    @classmethod
    def of(cls, graph: Graph, request: Request, pins: Pins) -> "Step":
        """The step over the whole batch."""
        engine, operators = request.engine, with_callers(graph)
        gradients = with_gradients(graph, trained(graph, request))
        fused = fused_tensors(graph, pins.on_results(graph)) if request.fuses_operators else set()
        slot_map, layers = SlotMap(graph, request.allow_uneven), blocks(graph, fused)
        training = bool(gradients)
        clock = Clock(
            len(graph.nodes),
            training,
            engine.updates_one_tensor,
            training and (engine.widens_gradients or engine.has_update_buffers),
            engine.allocates_gradients_late,
        )

        kinds = Classifier(graph, request, pins, slot_map, layers, gradients, fused).kinds(
            operators
        )
        nodes = Nodes.of(operators, kinds, layers)
        windows = prefetching(graph, layers, request)
        timeline = timeline_of(graph, operators, kinds, nodes, clock, windows)
        places = PlaceFinder(kinds, nodes, timeline, layers).places(operators, request)
        pools = Pools.of(kinds, nodes, layers, request.profile.bucket_bytes)
        return cls(graph, request, pins, slot_map, layers, clock, kinds, nodes, places, pools)

    @property
    def engine(self) -> Engine:
        """What runs it."""
        return self.request.engine

    @cached_property
    def profile(self) -> Profile:
        """The constants that price it."""
        profile, infos = self.request.profile, (each.info for each in self.kinds.operators)
        if profile.replays_steps and any(isinstance(info, Dispatch) for info in infos):
            return replace(profile, replays_steps=False)
        return profile

    @cached_property
    def decodes(self) -> bool:
        """Whether it reads a KV cache."""
        return any(tensor.cache for tensor in self.kinds.tensors)

    @property
    def forward_passes(self) -> int:
        """For each micro-batch, without recomputation. DPO's reference model has one too."""
        return 2 if self.request.objective == "dpo" else 1

    @property
    def reduces_once(self) -> bool:
        """Whether several micro-batches' gradients are added up before they are reduced."""
        return self.micro_batches > 1 and "reduce" in self.engine.once_a_step

    def redistributions(self, tensor: TensorKind, edge: Edge) -> tuple[RedistributionKind, ...]:
        """Those that run along one of a tensor's edges."""
        kinds = () if tensor.stays else edge.redistributions
        return (*kinds, "reduce") if self.reduces_once and "update" in kinds else kinds

    def modes_that_repeat(self, tensor: TensorKind, edge: Edge) -> Modes:
        """Those in which recomputation runs an edge's forward redistribution once more."""
        is_gathered_anyway = tensor.storage and "again" in edge.redistributions
        return 0 if is_gathered_anyway and self.engine.shares_gathers else edge.reruns

    @property
    def storages(self) -> dict[str, Storage]:
        """How each parameter is held."""
        return {name: own for name in self.graph.tensors if (own := self.kind_of(name).storage)}

    def routing(self, tensor: TensorKind) -> Routing | None:
        """How a tensor travels, if it has the rows that go to the experts, or come back."""
        operators = self.kinds.operators
        made_by = tensor.producer and operators[tensor.producer.operator].info
        readers = (operators[port.operator].info for port in tensor.readers if port.position == 0)
        choices = next((info.k for info in readers if isinstance(info, Combine)), 0)
        if isinstance(made_by, Dispatch) and tensor.shape == made_by.outputs[0]:
            choices = int(made_by.inputs[2][-1])
        if not choices:
            return None
        loads = (each.info.imbalance for each in operators if isinstance(each.info, GroupedMatMul))
        return Routing(choices, max(loads, default=1.0), self.profile.tp_overlap)

    def kind_of(self, tensor: str) -> TensorKind:
        """A tensor's kind, by its name."""
        return self.kinds.tensors[self.kinds.of_tensor[tensor]]

"""A plan in the form that an engine follows: each operator's layouts, and each tensor's steps."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from shardplan.cost.engine_masks import holdable_options, runnable_strategies
from shardplan.graph.parts import Node
from shardplan.graph.recomputation import FULL
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import Move
from shardplan.operators.work import Usage
from shardplan.request.engine import Engine
from shardplan.request.parameters import trained
from shardplan.request.precision import Storage
from shardplan.result.pipeline import Pipeline
from shardplan.result.record import PlanRecord
from shardplan.result.restore import restored
from shardplan.step.kinds import Copy
from shardplan.step.micro_batches import graph_of
from shardplan.step.timeline import prefetching

Moves = tuple[Move, ...]


class Redistributions(NamedTuple):
    """The steps to a copy, the same steps again in the backward pass, and the gradient's back."""

    forward: Moves = ()
    again: Moves = ()
    gradient: Moves = ()


class Read(NamedTuple):
    """One operand. Its moves start at the tensor's last copy, and its gradient skips `held`."""

    tensor: str
    layout: Layout
    gradient: Layout | None
    redistributions: Redistributions


@dataclass(frozen=True)
class PlannedOperator:
    """`strategy` says which factor of the operator's rule each mesh axis splits."""

    node: Node
    usage: Usage
    strategy: Layout
    reads: tuple[Read, ...]
    outputs: tuple[Layout, ...]
    reruns_in: str | None  # the layer whose backward pass runs it again
    is_ring: bool = False  # an attention whose keys and values pass from device to device


@dataclass(frozen=True)
class PlannedTensor:
    """`copies` has `source`, and maybe `held`, `shared`, `shared_gradient`, `gradient`, `state`."""

    copies: dict[str, Layout]
    storage: Storage | None
    to_held: Moves
    to_shared: Redistributions
    update: Moves
    dropped: bool  # it is made again, instead of kept for the backward pass
    reduce: Moves = ()  # once a step, from where a parameter's gradient accumulates
    offloaded: bool = False  # it waits in main memory until its layer runs again


class ExecutionPlan:
    """One stage's steps. `operators` are in running order, and `outputs` are the caller's reads.

    `graph` is the whole model's. `engines/support.py` checks that an engine can run the plan.
    """

    def __init__(self, plan: PlanRecord, engine: Engine | None = None, stage: int = 0) -> None:
        solution, stages = restored(plan, engine)
        self.pipeline = Pipeline(solution, stages, stage)
        self._readout = self.pipeline.readouts[stage]
        self._step, self._options = solution.pricing.step, solution.pricing.options
        self.graph, self.mesh, self.collective_costs = (
            graph_of(self._step),
            solution.mesh,
            self._options.collective_costs,
        )
        self.micro_batches = plan.micro_batches  # `graph` is one of them
        self.trained = trained(self.graph, self._step.request)  # parameters and inputs
        self._choices = self._readout.choices
        self._reads: dict[int, dict[int, Read]] = defaultdict(dict)
        own = set(self._readout.tensors)
        self.tensors = {name: self._tensor(name) for name in self.graph.tensors if name in own}
        nodes, step = self.graph.nodes, self._step
        self.operators = {
            node.name: self._operator(node, kind, number)
            for node, kind, number in zip(
                nodes, step.kinds.of_operator, step.nodes.of_operator, strict=False
            )
            if self._readout.owns(number)
        }
        callers = filter(self._readout.owns, step.nodes.of_operator[len(nodes) :])
        self.outputs = {read.tensor: read for read in (self._reads[n][0] for n in callers)}
        self.bucket_bytes, self.engine = step.pools.bucket_bytes, step.engine
        self.windows = prefetching(step.graph, step.blocks, step.request)
        self.loss_chunks = plan.loss_chunks if step.nodes.loss_switch is not None else 1
        choices = plan._context.stages, plan.recomputed, plan.loss_chunks, plan._context.storages
        # Its text is equal for two plans that run alike.
        self.fingerprint = (
            self.mesh,
            self.graph.tensors,
            solution.schedule[:4],
            plan.target,
            choices,
        )

    def beyond(self, engine: Engine) -> list[str]:
        """The tensors that an engine can't make, or can't take, as the plan lays them out."""
        step, options, sizes, refused = self._step, self._options, self.mesh.sizes, set()
        names = [*(node.name for node in self.graph.nodes), *step.graph.outputs]
        operators = zip(names, step.kinds.of_operator, step.nodes.of_operator, strict=True)
        for name, kind, node in operators:
            strategy = options.operators[kind].strategies[self._choices[node]]
            operator, is_own = step.kinds.operators[kind], self._readout.owns(node)
            if is_own and not runnable_strategies(engine, operator, (strategy,), sizes):
                refused.add(name)
        held = cache(lambda kind: holdable_options(engine, options.tensors[kind], "source", sizes))
        for name, placed in step.nodes.of_tensor.items():
            is_given = name in self.tensors and not step.kind_of(name).producer
            if is_given and self._choices[placed.copies["source"]] not in held(placed.kind):
                refused.add(name)
        return [name for name in step.nodes.of_tensor if name in refused]

    def rename(self, names: Mapping[str, str]) -> None:
        """Give some parameters the names that a model has for them."""

        def new(name: str) -> str:
            return names.get(name, name)

        def renamed(operator: PlannedOperator) -> PlannedOperator:
            node = replace(operator.node, inputs=tuple(map(new, operator.node.inputs)))
            reads = tuple(read._replace(tensor=new(read.tensor)) for read in operator.reads)
            return replace(operator, node=node, reads=reads)

        self.operators = {name: renamed(own) for name, own in self.operators.items()}
        self.tensors = {new(name): own for name, own in self.tensors.items()}
        self.trained, self.graph = set(map(new, self.trained)), copy.copy(self.graph)
        self.graph.nodes = [replace(n, inputs=tuple(map(new, n.inputs))) for n in self.graph.nodes]
        self.pipeline.planned_names = {new: old for old, new in names.items()}
        self.graph.tensors = {
            new(n): replace(t, name=new(n)) for n, t in self.graph.tensors.items()
        }

    def _operator(self, node: Node, kind: int, number: int) -> PlannedOperator:
        options, choice = self._options.operators[kind], self._choices[number]
        block = self._step.nodes.block_of[number]
        reruns = self._readout.is_in(self._step.kinds.operators[kind].reruns, block)
        return PlannedOperator(
            node,
            self._step.kinds.operators[kind].usage,
            options.strategies[choice],
            tuple(self._reads[number][position] for position in range(len(node.inputs))),
            tuple(each[choice] for each in options.outputs),
            self._step.blocks[block].name if reruns else None,
            choice >= options.first_ring,
        )

    def _tensor(self, name: str) -> PlannedTensor:
        """It also notes each reader's `Read` of the tensor."""
        placed, choices = self._step.nodes.of_tensor[name], self._choices
        options, kind = self._options.tensors[placed.kind], self._step.kind_of(name)
        arriving: dict[tuple[Copy, int], dict[str, Moves]] = defaultdict(dict)  # by copy and node
        update: Moves = ()
        reduce: Moves = ()
        for edge in self._readout.edges(name):
            moves = dict(self._readout.moves(placed.kind, edge))
            update, reduce = moves.pop("update", update), moves.pop("reduce", reduce)
            arriving[edge.edge.later, edge.later].update(moves.items())
        for port, node in (each for each in placed.readers if self._readout.owns(each[1])):
            values, gradients = options.copies[port]
            layout, to_reader = values[choices[node]], Redistributions(**arriving[port, node])
            if kind.held_whole and not kind.constant:
                ends = options.values.numbers([Layout.replicated(len(layout)), layout.finished()])
                cut = tuple(options.values.path(*ends))
                to_reader = Redistributions(cut, cut if port.kept else ())
            gradient = gradients[choices[node]] if port.gradient else None
            self._reads[node][port.position] = Read(name, layout, gradient, to_reader)
        held, shared = (arriving[to, placed.copies.get(to, -1)] for to in ("held", "shared"))
        block = self._step.nodes.block_of[placed.copies["source"]]
        return PlannedTensor(
            self._readout.copies(name),
            kind.storage,
            held.get("forward", ()),
            Redistributions(**shared),
            update,
            self._readout.is_in(kind.dropped, block),
            reduce,
            kind.offloaded and self._readout.is_in(FULL, self._step.nodes.recomputed_with(placed)),
        )

"""Run a saved plan's step, one operator after another, as the cost model's page tells it.

It takes plain kernels, and no overlap of parameters' traffic, which `two_streams.py` has.
It reads the plan's choices and none of its figures. Of the planner it uses nothing: only the
operators' own declarations, where layers start, and the times of one kernel and of one path
between two layouts.
"""

import json
import math
from collections import Counter

import msgspec
import numpy as np

from shardplan.graph.document import from_document
from shardplan.graph.rewrites.inference import without_training_loss
from shardplan.graph.rewrites.mixed_precision import in_compute_type
from shardplan.graph.writing import to_document
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.kernels import Kernel, kernel_seconds
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import CollectiveCosts
from tests.cost.walk_layers import logits, mark_reruns
from tests.cost.walk_operators import possible_layouts, read_operators
from tests.cost.walk_tensors import Buffer, Constant, Parameter, SparseTable, Value, exposed

TIME_KINDS = ("compute", "recomputation", "communication", "optimizer")
MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations", "temporaries")


class Walk:
    """`ns` are nanoseconds by kind, and `memory` is bytes by kind at each moment.

    A plan with micro-batches needs `graph`: its model, built at one micro-batch's size.
    """

    def __init__(self, plan, graph=None):
        saved = json.loads(plan.to_json())["private"]
        self.request, self.mesh_sizes = saved["request"], plan.mesh
        self.collective_costs = CollectiveCosts(
            msgspec.convert(saved["cluster"], Cluster), Mesh.unnamed(plan.mesh)
        )
        compute, self.micro_batches = self.request["precision"]["compute"], plan.micro_batches
        if graph:
            graph = graph if self.request["optimizer"] else without_training_loss(graph)
            saved["graph"] = to_document(in_compute_type(graph, compute) if compute else graph)
        self.graph = from_document(saved["graph"])
        self.operators, self.gradients = read_operators(self.graph, saved, plan.mesh)
        self.made_again = mark_reruns(self.graph, self.operators, plan.recomputed)
        self.possible_layouts = possible_layouts(self.graph, plan.mesh, self.request)
        self.producers = {name: each for each in self.operators for name in each.results}
        self.turn = len(self.operators)
        self.end = 2 * self.turn if self.gradients else self.turn
        self.ns = dict.fromkeys(TIME_KINDS, 0)
        self.collectives, self.buffers, self.statistics = Counter(), [], {}
        self.values = {
            name: self._value(self.graph.tensors[name], layouts)
            for name, layouts in saved["stages"][0]["tensors"].items()
        }
        in_order = sorted(self.operators, key=lambda operator: operator.moment)
        for operator in in_order:
            self._forward(operator)
        self._hand_over()
        for operator in reversed(in_order):
            self._backward(operator, 2 * self.turn - operator.moment)
        for value in self.values.values():
            value.come_again()
        self._keep_what_views_read(self._fill_waits())
        self._let_go()
        if plan.loss_chunks > 1:
            self._cut_logits(plan.loss_chunks)
        self.memory = [self._memory_at(moment) for moment in range(self.end + 1)]

    def _value(self, tensor, layouts):
        readers = [
            (operator, position in operator.needs)
            for operator in self.operators
            for position, name in enumerate(operator.inputs)
            if name == tensor.name
        ]
        if tensor.name in self.graph.outputs:
            readers.append((None, tensor.name in self.gradients))
        sparse = any(reader and reader.info.attributes.get("sparse") for reader, _ in readers)
        kind = Value if not tensor.parameter else SparseTable if sparse else Parameter
        value = (Constant if tensor.constant else kind)(self, tensor, layouts, readers)
        if tensor.name not in self.producers:
            value.arrive()
        return value

    def _seconds(self, kernels):
        return sum(
            float(np.sum(kernel_seconds(self.collective_costs.cluster.device, k))) for k in kernels
        )

    def kernel_ns(self, kernels, rounds=1):
        return math.ceil(self._seconds(kernels) * rounds * 1e9)

    def compute_ns(self, operator):
        """Both passes."""
        kernels = operator.info.kernels(operator.shard, operator.usage)
        return self.kernel_ns(kernels, operator.rounds)

    def rerun_ns(self, operator):
        kernels = operator.info.forward(operator.shard, operator.usage) * bool(operator.rerun_in)
        return self.kernel_ns(kernels, operator.rounds)

    def spend(self, kind, ns):
        """In each micro-batch."""
        self.ns[kind] += ns * self.micro_batches

    def _collective(self, phase, operator, kind, axes, size, count=1):
        self.collectives[phase, operator.name, kind, axes, int(size[0])] += (
            count * self.micro_batches
        )
        return count * int(self.collective_costs.ns(kind, axes, size)[0])

    def _exchange(self, operator, phase, sizes):
        for size in sizes if (axes := operator.reduced_axes) else ():
            self.spend("communication", self._collective(phase, operator, "all_reduce", axes, size))

    def _pass_round(self, operator, compute, **laps):
        """In a lap, each block of a ring's keys and values visits every other device."""
        if axes := operator.ring_axes:
            block, hops = sum(operator.shard.input_bytes[1:3]), operator.rounds - 1
            traffic = sum(
                self._collective(phase, operator, "permute", axes, block, count * hops)
                for phase, count in laps.items()
            )
            self.spend("communication", exposed(traffic, compute))

    def _forward(self, operator):
        moment, operands = operator.moment, []
        for position, name in enumerate(operator.inputs):
            value, layout = self.values[name], operator.input_layouts[position]
            if position in operator.inside:
                assert layout == value.layouts["source"], "a kernel has one layout"
            else:
                operands.append(value.read("forward", layout, moment))
        self.spend("compute", compute := self.compute_ns(operator))
        self._exchange(operator, "forward", sizes := operator.info.exchanges(operator.shard)[0])
        self._pass_round(operator, compute, forward=1, backward=2 * bool(operator.needs))
        if operator.rerun_in:
            self.spend("recomputation", again := self.rerun_ns(operator))
            self._exchange(operator, "backward", sizes)
            self._pass_round(operator, again, backward=1)
        if operator.needs:
            size = int(np.sum(operator.info.statistic_bytes(operator.shard)))
            self.statistics[operator.name] = Buffer(Layout(), size, moment, moment)
            self.buffers.append(self.statistics[operator.name])
        for name in () if operator.fused_into else operator.results:
            self.values[name].produce(moment, operands[0] if operator.info.view else None)

    def _hand_over(self):
        for name in self.graph.outputs:
            value = self.values[name]
            layout = value.layouts["output"]
            assert layout == layout.finished(), "an output has no partial sum"
            value.read("forward", layout, self.turn)
            if name in self.gradients:
                value.return_gradient(layout, self.turn)

    def _backward(self, operator, moment):
        for position in operator.usage.kept.inputs:
            value = self.values[operator.inputs[position]]
            value.read("backward", operator.input_layouts[position], moment)
        if not operator.needs:
            return
        self.statistics[operator.name].use(moment)
        self._exchange(operator, "backward", operator.info.exchanges(operator.shard)[1])
        passes_on = not operator.computes_gradients and not operator.inside
        for value in map(self.values.get, operator.results):
            if operator.usage.kept.output:
                value.source.use(moment)
            if value.gradient:
                value.gradient.use(moment - passes_on)
        for position in operator.needs - operator.inside:
            value = self.values[operator.inputs[position]]
            value.return_gradient(operator.gradient_layout(position), moment)

    def _fill_waits(self):
        """Make `shared` early if nothing else holds the value. Returns how long each is held."""
        held_until = {}
        for name, value in self.values.items():
            if value.source:
                last = max(value.source.last, value.waiting.last)
                if not value.source.is_copy:
                    last = max(last, held_until[self.producers[name].inputs[0]])
                if shared := value.shared.get("forward"):
                    shared.first, last = min(shared.first, last + 1), max(last, shared.last)
                held_until[name] = last
        return held_until

    def _keep_what_views_read(self, held_until):
        """Once the viewed tensor is let go, the view's own stops take its buffer over."""
        for operator in reversed(self.operators):
            if operator.info.view:
                view, viewed = self.values[operator.name], self.values[operator.inputs[0]]
                viewed.last_read = max(viewed.last_read, view.last_read)
                buffer = view.source.made_from
                while buffer is not viewed.source:
                    buffer.use(min(view.last_read, held_until[viewed.name]))
                    buffer = buffer.made_from

    def _let_go(self):
        """What is made again is absent while later layers run. What it is made from stays."""
        for name, layer in self.made_again.items():
            for buffer in self.values[name].buffers:
                buffer.absent = range(layer.end, 2 * self.turn - layer.end + 1)
        for operator in self.operators:
            if layer := operator.rerun_in:
                if statistics := self.statistics.get(operator.name):
                    statistics.absent = range(layer.end, 2 * self.turn - layer.end + 1)
                for name in set(operator.inputs).difference(self.made_again):
                    self.values[name].keep_until(2 * self.turn - layer.end + 1)

    def _cut_logits(self, chunks):
        head, names = logits(self.operators)
        adding = Kernel(2 * head.shard.input_bytes[1], launches=5)
        self.spend("compute", (chunks - 1) * self.kernel_ns([adding]))
        for buffer in (each for name in names for each in self.values[name].buffers):
            buffer.bytes = -(-buffer.bytes // chunks)

    def _memory_at(self, moment):
        totals = dict.fromkeys(MEMORY_KINDS, 0)
        for buffer in self.buffers:
            if buffer.is_charged(moment):
                waits = buffer.first <= self.turn < buffer.last and not buffer.absent
                totals[buffer.kind or ("activations" if waits else "temporaries")] += buffer.bytes
        return totals

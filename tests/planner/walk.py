"""Run a saved plan's step, one operator after another, as docs/cost-model.md tells it.

It reads the plan's choices and none of its figures. Of the planner it uses nothing: only the
operators' own declarations, and the times of one kernel and of one path between two layouts.
"""

import json
import math
from collections import Counter

import msgspec
import numpy as np

from shardplan.hardware.cluster import Cluster
from shardplan.hardware.kernels import kernel_seconds
from shardplan.hardware.mesh import Mesh
from shardplan.layout.layout import Layout
from shardplan.layout.resharding import Fabric
from tests.planner.walk_operators import possible_layouts, read_operators
from tests.planner.walk_tensors import Buffer, Constant, Parameter, SparseTable, Value

MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations", "temporaries")


class Walk:
    """`ticks` are nanoseconds by kind, and `memory` is bytes by kind at each moment."""

    def __init__(self, plan):
        saved = json.loads(plan.to_json())["private"]
        self.request, self.mesh_sizes = saved["request"], plan.mesh
        self.fabric = Fabric(msgspec.convert(saved["cluster"], Cluster), Mesh.unnamed(plan.mesh))
        self.graph, self.operators, self.gradients = read_operators(saved, plan.mesh)
        self.possible_layouts = possible_layouts(self.graph, plan.mesh, self.request)
        self.producers = {name: each for each in self.operators for name in each.results}
        self.turn = len(self.operators)
        self.end = 2 * self.turn if self.gradients else self.turn
        self.ticks = dict.fromkeys(("compute", "communication", "optimizer"), 0)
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
            if value.first_leg_ticks:
                self.ticks["communication"] += value.exposed_ticks()
        self._keep_what_views_read(self._fill_waits())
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
        return sum(float(np.sum(kernel_seconds(self.fabric.cluster.device, k))) for k in kernels)

    def kernel_ticks(self, kernels):
        return math.ceil(self._seconds(kernels) * 1e9)

    def even_share_of_ticks(self, operator):
        unsplit = operator.info.kernels(operator.info.whole, operator.usage)
        return math.floor(self._seconds(unsplit) * 1e9 / math.prod(self.mesh_sizes))

    def run(self, kind, kernels):
        self.ticks[kind] += self.kernel_ticks(kernels)

    def _exchange(self, operator, phase):
        forward, backward = operator.info.exchanges(operator.shard)
        if axes := operator.reduced_axes:
            for size in forward if phase == "forward" else backward:
                self.collectives[phase, operator.name, "all_reduce", axes, int(size[0])] += 1
                self.ticks["communication"] += int(self.fabric.ticks("all_reduce", axes, size)[0])

    def _forward(self, operator):
        moment, operands = operator.moment, []
        for position, name in enumerate(operator.inputs):
            value, layout = self.values[name], operator.input_layouts[position]
            if position in operator.inside:
                assert layout == value.layouts["source"], "a kernel has one layout"
            else:
                operands.append(value.read("forward", layout, moment))
        self.run("compute", operator.info.kernels(operator.shard, operator.usage))  # both passes
        self._exchange(operator, "forward")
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
            assert layout == layout.finished(), "an output has no pending sum"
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
        self._exchange(operator, "backward")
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

    def _memory_at(self, moment):
        totals = dict.fromkeys(MEMORY_KINDS, 0)
        for buffer in self.buffers:
            if buffer.alive(moment) and not buffer.lies_in_another(moment):
                waits = buffer.first <= self.turn < buffer.last
                totals[buffer.kind or ("activations" if waits else "temporaries")] += buffer.bytes
        return totals

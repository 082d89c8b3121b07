"""The records that a plan lists, put together from its stages."""

from collections import Counter
from functools import cached_property
from typing import get_args

from shardplan.cost import rings
from shardplan.cost.recipes import role_of
from shardplan.graph.recomputation import Mode
from shardplan.layout.layout import PARTIAL, at_end
from shardplan.operators.families.attention import Attention
from shardplan.operators.families.unknown import Unknown
from shardplan.result.record import (
    CollectiveRecord,
    OperatorRecord,
    Phase,
    StageRecord,
    TensorRecord,
)
from shardplan.result.stage_readout import Collective, StageReadout, TimeKind
from shardplan.search.solution import Solution
from shardplan.step.pipeline.stages import Stages
from shardplan.units import NS_PER_SECOND


class Readout:
    """Reads a solution as records. Tensors and operators are those of one micro-batch."""

    def __init__(self, solution: Solution, stages: Stages) -> None:
        self._solution, self._pricing = solution, solution.pricing
        self._step = solution.pricing.step
        self.stages = [StageReadout(solution, stages, at) for at in range(len(solution.cuts))]

    @cached_property
    def _ns(self) -> list[dict[TimeKind, int]]:
        return [each.ns_by_kind() for each in self.stages]

    def operators(self) -> dict[str, OperatorRecord]:
        """Each operator's splits, in running order."""
        choices = {name: rest for stage in self.stages for _, name, *rest in stage.operators()}
        return {node.name: self._operator(*choices[node.name]) for node in self._step.graph.nodes}

    def _operator(self, kind: int, choice: int) -> OperatorRecord:
        operator, options = self._step.kinds.operators[kind], self._pricing.options.operators[kind]
        info, sizes = operator.info, self._solution.mesh.sizes
        operands = zip(options.inputs, info.inputs, strict=True)
        return OperatorRecord(
            type=info.label if isinstance(info, Unknown) else info.type,
            splits=[list(each[choice].splits(len(shape), sizes)) for each, shape in operands],
            roles=[role_of(operator, placement) for placement in options.strategies[choice]],
            seconds=float(self._pricing.operators[kind].compute_ns[choice]) / NS_PER_SECOND,
        )

    def with_methods(self, operators: dict[str, OperatorRecord]) -> dict[str, OperatorRecord]:
        """Each Attention says how it copes with a split sequence, if it must."""
        options = self._pricing.options.operators
        for stage in self.stages:
            matmuls: list[OperatorRecord] = []  # since the last Attention
            for _, name, kind, choice in stage.operators():
                record, operator = operators[name], self._step.kinds.operators[kind]
                if isinstance(operator.info, Attention):
                    before = [each["roles"] for each in matmuls[-1:]]
                    is_ring = choice >= options[kind].first_ring
                    if methods := rings.methods(record["roles"], before, is_ring):
                        record["context_parallel"] = methods
                    matmuls = []
                elif operator.parameter_elements:
                    matmuls.append(record)
        return operators

    def tensors(self) -> dict[str, TensorRecord]:
        """Each tensor as it is stored, arrives or is produced, in the first stage that has it."""
        step, records = self._step, {}
        makers = {name: stage for stage in self.stages[::-1] for name in stage.tensors}
        for stage in self.stages:
            makers.update((name, stage) for _, name, *_ in stage.operators())
        for name in step.graph.tensors:
            tensor_kind, source = step.kind_of(name), makers[name].source(name)
            records[name] = TensorRecord(
                shape=list(at_end(tensor_kind.shape)),
                dtype=tensor_kind.storage.weights if tensor_kind.storage else tensor_kind.dtype,
                axes=source.axes(len(tensor_kind.shape)),
                pending=list(source.axes_with(PARTIAL)),
            )
        return records

    def collectives(self) -> list[CollectiveRecord]:
        """The collectives by phase, and within one by stage and in the order of the tensors."""
        runs: Counter[Collective] = Counter()
        for stage in self.stages:
            for run, count in stage.runs.items():
                runs[run._replace(ends=())] += count
        return [
            CollectiveRecord(
                kind=run.kind,
                phase=phase,
                tensor=run.tensor,
                group_size=self._solution.mesh.devices_along(run.axes) if run.axes else 2,
                bytes=run.buffer_bytes,
                count=count,
                seconds=run.ns / NS_PER_SECOND,
                axes=list(run.axes),
            )
            for phase in get_args(Phase)
            for run, count in runs.items()
            if run.phase == phase
        ]

    def seconds_by_kind(self) -> dict[str, float]:
        """Times as a mean over the stages. All but `hidden_communication` add up to the step."""
        count = len(self.stages)
        ns = {kind: sum(stage[kind] for stage in self._ns) / count for kind in get_args(TimeKind)}
        if not self._step.request.offload:
            del ns["offloading"]
        ns["bubble"] = max(0, self._solution.step_ns - sum(ns.values())) if count > 1 else 0
        sent = sum(run.ns * times for each in self.stages for run, times in each.runs.items())
        ns["hidden_communication"] = max(0, sent / count - ns["communication"])
        return {kind: total / NS_PER_SECOND for kind, total in ns.items()}

    def memory_bytes_by_kind(self) -> dict[str, int]:
        """The memory at the worst moment of the fullest stage."""
        peaks = [point.peak for point in self._solution.points]
        return self.stages[peaks.index(max(peaks))].memory_bytes_by_kind()

    def pipeline(self) -> list[StageRecord]:
        """Each stage, first to last."""
        blocks = self._step.blocks
        return [
            StageRecord(
                layers=[name for block in stage.blocks if (name := blocks[block].name)],
                seconds=sum(ns.values()) / NS_PER_SECOND,
                peak_memory_bytes=point.peak,
                micro_batches_in_flight=stage.in_flight if self._step.clock.training else 1,
            )
            for stage, ns, point in zip(self.stages, self._ns, self._solution.points, strict=True)
        ]

    def recomputed(self) -> dict[str, Mode]:
        """The layers that run some operators again."""
        modes = {block: each.mode(block) for each in self.stages for block in each.blocks}
        names = enumerate(block.name for block in self._step.blocks)
        return {name: modes[at] for at, name in names if name and modes[at] != "none"}

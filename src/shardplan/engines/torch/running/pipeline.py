"""Chunks as the stages of `torch.distributed.pipelining`, whose schedules give the order of passes.

torch's own stage would run a module under autograd, and hold a buffer for every micro-batch. These
run a program's pieces, and make each buffer when its message is asked for.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.pipelining.stage import _PipelineStageBase

from shardplan.engines.torch.lowering.recording import Spec
from shardplan.engines.torch.running.micro_batches import ChunkPasses
from shardplan.engines.torch.running.program import Program
from shardplan.engines.torch.running.runtime import Call, Runtime
from shardplan.engines.torch.shards.ranks import unobserved
from shardplan.layout.layout import Layout

_SCHEDULES = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "dualpipe-v": pipelining.ScheduleDualPipeV,
}
_Messages = dict[int, dict[int, Tensor]]  # by micro-batch, and then by their place in a program


class _Stage(_PipelineStageBase):
    """`passes` is set anew for each step."""

    passes: ChunkPasses

    def __init__(self, runtime: Runtime, number: int) -> None:
        pipeline, ranks = runtime.execution.pipeline, runtime.ranks
        super().__init__(nn.Module(), number, pipeline.count, ranks.device, ranks.stage_group)
        self.args_recv_info, self._sends_itself = {0: ()}, pipeline.schedule.name != "1f1b"
        self.clear_runtime_states()

    def clear_runtime_states(self) -> None:
        self._received: _Messages = {}
        self._tangents: _Messages = {}
        self._made: _Messages = {}
        self._gradients: _Messages = {}
        self.sending: list[Any] = []

    def forward_one_chunk(self, fwd_chunk_id: int, *_: Any, **__: Any) -> Any:
        made = self.passes.forward(fwd_chunk_id, self._received.pop(fwd_chunk_id, {}))
        self._made[fwd_chunk_id] = {} if self.is_last else made
        return self._made  # for a next chunk on this device to take its own from

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        tangents = self._tangents.pop(bwd_chunk_id, {})
        self._gradients[bwd_chunk_id] = self.passes.backward(bwd_chunk_id, tangents, full_backward)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        self.passes.weights(bwd_chunk_id)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        self._received[fwd_chunk_id] = buffers = buffers_for(self.passes.program, "received")
        return self._messages(dist.irecv, buffers, self.stage_index - 1)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        buffers = {} if self.is_last else buffers_for(self.passes.program, "tangent")
        self._tangents[bwd_chunk_id] = buffers
        return self._messages(dist.irecv, buffers, self.stage_index + 1)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._sent(self._made.pop(fwd_chunk_id), self.stage_index + 1)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._sent(self._gradients.pop(bwd_chunk_id), self.stage_index - 1)

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        self._received[mb_index] = prev_stage_outputs.pop(mb_index)

    def get_local_bwd_output(self, mb_index: int) -> Any:
        return self._gradients.pop(mb_index)

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        self._tangents[mb_index] = next_stage_bwd_outputs

    def _messages(self, kind: Any, tensors: Mapping[int, Tensor], stage: int) -> list[dist.P2POp]:
        peer = self._resolve_peer_global_rank(stage) if tensors else 0
        return [dist.P2POp(kind, tensors[at], peer, self.group) for at in sorted(tensors)]

    def _sent(self, tensors: Mapping[int, Tensor], stage: int) -> list[dist.P2POp]:
        """All schedules but 1F1B would keep each message until the step ends."""
        messages = self._messages(dist.isend, tensors, stage)
        if not self._sends_itself:
            return messages
        self.sending = [work for work in self.sending if not work.is_completed()]
        self.sending += [dist.isend(each.tensor, each.peer, self.group) for each in messages]
        return []

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """These open the connections. Where a V turns, the neighbour is this device itself."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != dist.get_rank()]

    def _prepare_forward_infra(self, *_: Any, **__: Any) -> None:
        """A program knows its own shapes."""

    def _prepare_backward_infra(self, *_: Any, **__: Any) -> None:
        """A program knows the shapes of its gradients."""

    def _create_grad_recv_info(self, act_send_info: Any) -> tuple[()]:
        return ()


def buffers_for(program: Program, kind: str) -> dict[Any, Tensor]:
    """Make room for a program's inputs of one kind."""
    buffers = {key[1]: program.recorded.specs[key].empty() for key in program.keys(kind)}
    if dist.get_backend() == "fake":  # no other stage will fill them
        return {n: x.normal_() if x.is_floating_point() else x.zero_() for n, x in buffers.items()}
    return buffers


class Schedule:
    """The plan's pipeline schedule, as this stage runs it."""

    def __init__(self, runtime: Runtime) -> None:
        stages, count, _, name, _ = runtime.execution.pipeline.schedule
        self._stages = [_Stage(runtime, chunk.number) for chunk in runtime.chunks]
        self._schedule: Any
        if name == "1f1b":  # it can run fewer micro-batches than stages, but refuses to be made so
            self._schedule = pipelining.Schedule1F1B(
                self._stages[0], max(count, stages), _no_loss, scale_grads=False
            )
            self._schedule._n_microbatches = count
        else:
            self._schedule = _SCHEDULES[name]([*self._stages], count, _no_loss, scale_grads=False)
        self._targets = torch.empty(count, device="cpu")

    def run(self, passes: Sequence[ChunkPasses]) -> None:
        """Run one step of this stage's chunks."""
        for stage, own in zip(self._stages, passes, strict=True):
            stage.passes = own
        self._schedule.step(target=self._targets, return_outputs=False)
        for stage in self._stages:
            del stage.passes
            while stage.sending:
                stage.sending.pop().wait()


def _no_loss(outputs: Any, target: Tensor) -> Tensor:
    """A schedule has a backward pass only if it has a loss. The last chunk takes its own."""
    return target


def forward_only(runtime: Runtime, passes: Sequence[ChunkPasses], number: int) -> dict[int, Tensor]:
    """Take one micro-batch through every chunk in turn. The last one's stage gets the outputs."""
    pipeline, group, made = runtime.execution.pipeline, runtime.ranks.stage_group, {}
    for chunk, own in zip(runtime.chunks, passes, strict=True):
        before, after = (pipeline.schedule.stage_of(chunk.number + step) for step in (-1, 1))
        if chunk.received and before != pipeline.stage:
            made = buffers_for(own.program, "received")
            for at in sorted(made):
                dist.recv(made[at], group=group, group_src=before)
        made = own.forward(number, made)
        for at in sorted(made) if chunk.sent and after != pipeline.stage else ():
            dist.send(made[at], group=group, group_dst=after)
    return made


def outputs_of_stages(
    runtime: Runtime, programs: Sequence[Program], call: Call
) -> tuple[list[Tensor], list[Layout]]:
    """Run a call with no gradients. Every stage gets its outputs, laid out as the last has them."""
    pipeline, ranks = runtime.execution.pipeline, runtime.ranks
    made = forward_only(runtime, [ChunkPasses(runtime, each, [call], {}) for each in programs], 0)
    last = pipeline.schedule.stage_of(pipeline.count - 1)
    shards = [each.contiguous() for each in made.values()]
    described: list[Any] = [list(map(Spec.of, shards)), programs[-1].layouts]
    with unobserved():
        dist.broadcast_object_list(described, group=ranks.stage_group, group_src=last)
    if pipeline.stage != last:
        shards = [spec._replace(device=ranks.device).empty() for spec in described[0]]
    for shard in shards:
        dist.broadcast(shard, group=ranks.stage_group, group_src=last)
    return shards, described[1]

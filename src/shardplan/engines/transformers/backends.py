"""What each backend of transformers' `Trainer` holds in memory, and what it can't run.

The sources are `fsdp2_prepare_model` in accelerate, and `runtime/zero` in DeepSpeed.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardplan.engines.transformers.trainer import Trainer
from shardplan.graph.graph import Graph
from shardplan.graph.layers import blocks
from shardplan.graph.linears import linears
from shardplan.hardware.dtypes import element_bytes
from shardplan.hardware.kernels import Amount
from shardplan.layout.storage import Stored
from shardplan.request.backend import Backend
from shardplan.request.engine import Buffers
from shardplan.request.offload import Offload
from shardplan.request.parameters import storages
from shardplan.request.precision import Precision, Storage
from shardplan.request.profiles import TRANSFORMERS
from shardplan.request.recipe_engine import broken
from shardplan.request.workload import Workload

# transformers' Adafactor works on one parameter at a time, with this many float32 copies of it.
_ADAFACTOR_COPIES = 4
_FLOAT32_BYTES = element_bytes("float32")


def _elements(graph: Graph, name: str) -> int:
    return math.prod(graph.tensors[name].shape)


def _gathered_bytes(graph: Graph, held: Mapping[str, Storage]) -> dict[str, float]:
    """Each parameter whole, as it travels between devices."""
    return {
        name: _elements(graph, name)
        * min(own.weight_bytes, element_bytes(graph.tensors[name].dtype))
        for name, own in held.items()
    }


def _table(graph: Graph) -> str:
    return next(node.inputs[0] for node in graph.nodes if node.info.type == "Embedding")


def _in_float32(asked: Precision) -> Precision:
    return Precision("float32", asked.compute, "float32", "float32")


class UnderBackend(Trainer):
    """The engine with one backend, at one ZeRO stage."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abstractmethod
    def takes(self, offload: Offload) -> bool:
        """Whether it has the backend's ZeRO stage, with these things in main memory."""

    def lacks(self, workload: Workload) -> list[str]:
        """Why it can't run this step."""
        on_host = [own for own in workload.storages if own.state_on_host]
        quantized = workload.request.quantization
        return broken(
            {
                "updates in main memory only with float32 moments; give --optimizer adamw": any(
                    own.compact_bytes for own in on_host
                ),
                "shards no weights that are packed as integers; give --weights nf4, or --zero 2": (
                    self.backend.stage == 3 and quantized and quantized.dtype in ("int8", "int4")
                ),
            }
        )

    def loading_bytes(self, workload: Workload) -> int:
        """bitsandbytes quantises on the device, so each has all of such a model at first."""
        sizes = _gathered_bytes(
            workload.graph, held := storages(workload.graph, workload.request, ())
        )
        quantized = [name for name, own in held.items() if own.groups]
        if self._shards_on_load and not quantized:
            return 0
        tensors = workload.graph.tensors
        unpacked = (
            _elements(workload.graph, n) * element_bytes(tensors[n].dtype) for n in quantized
        )
        is_in_turn = quantized and self.backend.name == "fsdp2" and self.backend.quantizes_in_turn
        loaded = 0 if is_in_turn else sum(sizes.values())
        return math.ceil(loaded + max(unpacked, default=0))

    def ways_to_load(self, workload: Workload) -> list[str]:
        """Flags that take less while loading."""
        request, sharded = workload.request, "--backend fsdp2 --zero 3"
        if not (quantization := request.quantization):
            return [sharded, "--weights nf4" if request.adapters else "--lora 16 --weights nf4"]
        unquantized = "an unquantised checkpoint" if quantization.method else "no --weights"
        narrower = ["--weights nf4"] if quantization.dtype == "int8" else []
        return [*narrower, f"{unquantized} and {sharded}, which shards the weights as they load"]

    @property
    def _shards_on_load(self) -> bool:
        return False


class DDP(UnderBackend):
    """DistributedDataParallel, or one device. The optimiser sees the weights as they were loaded.

    So it has no master weights, and its moments have the weights' type. PEFT widens the adapters.
    """

    title = f"{Trainer.title} with DDP"
    profile = replace(TRANSFORMERS, adapter_input_bytes=2)
    allocates_gradients_late = True

    def takes(self, offload: Offload) -> bool:
        return self.backend.stage == 0 and not (offload.optimizer or offload.parameters)

    def precision_of(self, asked: Precision, dtype: str, *, is_adapter: bool) -> Precision:
        if is_adapter:
            return _in_float32(asked)
        return replace(asked, optimizer_state=asked.optimizer_state or asked.weights or dtype)

    def buffers(self, graph: Graph, storages: Mapping[str, Storage], devices: int) -> Buffers:
        """Its buckets are a second copy of the gradients. Autocast keeps the weights it casts."""
        buckets = casts = update = 0
        for name, own in storages.items():
            elements, read_bytes = _elements(graph, name), element_bytes(graph.tensors[name].dtype)
            if own.gradients and devices > 1:
                buckets += elements * own.gradient_bytes
            if own.weight_bytes > read_bytes:
                casts += elements * read_bytes
            if own.is_factored:
                update = max(update, _ADAFACTOR_COPIES * _FLOAT32_BYTES * elements)
        return Buffers(step=buckets, forward=casts, update=update)

    def lacks(self, workload: Workload) -> list[str]:
        return broken(
            {
                "shards nothing and offloads only activations under DDP; give --backend"
                " deepspeed": (not self.takes(workload.request.offload)),
                "keeps no master weights under DDP; give --precision bf16-pure or bf16-autocast, or"
                " --backend deepspeed": any(own.master for own in workload.storages),
            }
        )


class FSDP2(UnderBackend):
    """accelerate widens what is trained to float32, and those shards are the master weights."""

    title = f"{Trainer.title} with FSDP2"
    allocates_gradients_late = sends_narrow_gradients = True
    once_a_step = ()

    def takes(self, offload: Offload) -> bool:
        return self.backend.stage == 3 and offload.optimizer == offload.parameters

    def precision_of(self, asked: Precision, dtype: str, *, is_adapter: bool) -> Precision:
        is_pure = asked.optimizer_state not in (None, "float32") and not is_adapter
        return asked if is_pure else _in_float32(asked)

    def buffers(self, graph: Graph, storages: Mapping[str, Storage], devices: int) -> Buffers:
        """Weights arrive in one buffer, and gradients leave in one. Each lasts a layer longer.

        The head stays gathered until its backward pass, which a reference model never has. The
        embedding runs backward last, when it is there twice, and so is any gradient of it.
        """
        sizes = _gathered_bytes(graph, storages)
        gradients = {name: size * bool(storages[name].gradients) for name, size in sizes.items()}
        layers = (graph.nodes[each.start : each.end] for each in blocks(graph, ()) if each.name)
        read = [{name for node in layer for name in node.inputs} & sizes.keys() for layer in layers]
        table, head = _table(graph), linears(graph)[-1].weight
        largest_layer = max(sum(map(sizes.__getitem__, names)) for names in read)
        return Buffers(
            step=sizes[head] if storages[head].reference_bytes else 0,
            layers=max(0, largest_layer - sizes[head]),  # besides the room that the head has
            forward=sum(sizes.values()) if self.backend.keeps_gathered else sizes[head],
            head=gradients[head],
            backward=max(sum(map(gradients.__getitem__, names)) for names in read),
            update=sizes[table] + 2 * gradients[table],
        )

    def lacks(self, workload: Workload) -> list[str]:
        offload = workload.request.offload
        return super().lacks(workload) + broken(
            {
                "shards everything under FSDP2; give --zero 3, or --backend deepspeed": (
                    self.backend.stage != 3
                ),
                "offloads weights and their optimiser together under FSDP2; give --offload"
                " optimizer,parameters, or --backend deepspeed": (
                    offload.optimizer != offload.parameters
                ),
                "runs adafactor only on whole matrices; give --backend ddp, and no --zero": any(
                    own.is_factored for own in workload.storages
                ),
            }
        )

    @property
    def _shards_on_load(self) -> bool:
        return True


class DeepSpeed(UnderBackend):
    """It narrows the whole model, adapters too, and keeps float32 masters in flat partitions."""

    title = f"{Trainer.title} with DeepSpeed"

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        # Stage 0 reduces them after the backward pass, in `buffered_allreduce_fallback`.
        self.can_overlap_gradients = backend.stage != 0

    def takes(self, offload: Offload) -> bool:
        least = 3 if offload.parameters else int(offload.optimizer)
        return (self.backend.stage or 0) >= least

    def gradient_buffer_bytes(
        self, storage: Storage, options: Sequence[Stored], stages: int
    ) -> Amount:
        """As its own estimators count: a float32 partition, which at stage 3 is the gradient."""
        return _FLOAT32_BYTES - (storage.gradient_bytes if self.backend.stage == 3 else 0)

    def buffers(self, graph: Graph, storages: Mapping[str, Storage], devices: int) -> Buffers:
        """Gradients are copied into a bucket, and below stage 3 a second fills while that is sent.

        At stage 3, weights that will soon be needed again stay gathered. A gradient that is too
        large for the bucket is copied to be sent, and so is a sub-group's to be updated.

        Stage 0 has no buckets. The flat copy that it sends is freed before the update makes its
        float32 gradients, which are larger and are counted already.
        """
        if self.backend.stage == 0:
            return Buffers()
        backend, sizes = self.backend, _gathered_bytes(graph, storages)
        table, head = graph.tensors[_table(graph)], linears(graph)[-1].weight
        usual_bucket, narrow_bytes = table.shape[1] ** 2, element_bytes(table.dtype)
        bucket_bytes = (backend.reduce_bucket_size or usual_bucket) * narrow_bytes
        if backend.stage != 3:
            return Buffers(2 * bucket_bytes)
        ahead = (
            usual_bucket if backend.prefetch_bucket_size is None else backend.prefetch_bucket_size
        )
        live = min(backend.max_live_parameters, backend.max_reuse_distance + ahead)
        updated = (n for n, own in storages.items() if own.gradients and not own.state_on_host)
        sub_group = min(backend.sub_group_size, sum(_elements(graph, n) for n in updated) / devices)
        return Buffers(
            step=bucket_bytes + min(live * narrow_bytes, sum(sizes.values())),
            head=sizes[head] if storages[head].gradients else 0,
            update=sub_group * narrow_bytes,
        )

    def lacks(self, workload: Workload) -> list[str]:
        trained = [own for own in workload.storages if own.gradients]
        return super().lacks(workload) + broken(
            {
                "offloads the optimiser from --zero 1, and parameters at --zero 3; raise --zero": (
                    not self.takes(workload.request.offload)
                ),
                "keeps float32 master weights beside the model's own under DeepSpeed; give"
                " --precision bf16-mixed, fp16-mixed or fp32": any(
                    (own.weights, own.master_weights) != (workload.compute, "float32")
                    for own in trained
                ),
                "runs adafactor only on whole matrices; give --backend ddp, and no --zero": any(
                    own.is_factored for own in trained
                ),
            }
        )

    @property
    def _shards_on_load(self) -> bool:
        return self.backend.stage == 3 and self.backend.shards_on_load

"""A config's plan, run with random weights and tokens, for its time and its memory."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardplan.engines.sizes import input_names
from shardplan.engines.torch.entry import forward_backward, to_torch
from shardplan.engines.torch.running.runtime import runtime_of
from shardplan.engines.torch.shards.ranks import this_device, unobserved
from shardplan.engines.torch.shards.weights import torch_dtype
from shardplan.errors import ShardplanError
from shardplan.extras import require
from shardplan.graph.linears import adapter_half
from shardplan.importers.huggingface.pretrained import module_on_meta
from shardplan.result.record import PlanRecord

# The first step lowers and compiles, and the second is the first to have the optimiser's state.
_WARM_UP_STEPS, _TIMED_STEPS = 2, 5
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "momentum": lambda parameters, **settings: torch.optim.SGD(
        parameters, momentum=0.9, **settings
    ),
    "sgd": torch.optim.SGD,
}


class Measurement(NamedTuple):
    """The median step, and the most that tensors took on any device that ran."""

    seconds: float
    peak_bytes: int
    device: str


@contextmanager
def in_job(plan: PlanRecord) -> Iterator[int | None]:
    """Join torchrun's job. Or else be the first rank of the fullest stage, and give its number.

    The collectives of that lone rank only copy its own data.
    """
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group()
        stage = None
    else:
        peaks = [each["peak_memory_bytes"] for each in plan.pipeline]
        devices = plan._context.cluster.devices
        stage = peaks.index(max(peaks)) if peaks else 0
        rank = stage * devices // plan.stages
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=devices)
    try:
        yield stage
    finally:
        dist.destroy_process_group()


class RandomStep:
    """Calling it runs one step. Every rank makes one."""

    def __init__(self, plan: PlanRecord) -> None:
        request = plan._context.request
        torch.manual_seed(0)
        with unobserved():
            module = _module_of(plan)
        self.model = self._called = to_torch(plan, module)
        self.inputs, self.optimizer = _random_inputs(plan, self.model), None
        if request.optimizer:
            if request.optimizer not in _OPTIMIZERS:
                raise ShardplanError(f"measure has no {request.optimizer}; plan with adamw or sgd")
            trained = [x for x in self.model.parameters() if x.requires_grad]
            self.optimizer = _OPTIMIZERS[request.optimizer](
                trained or [{"params": []}], lr=1e-5, fused=True
            )

    def compile(self) -> None:
        """Compile the steps that follow."""
        self._called = torch.compile(self.model)

    def __call__(self, *, eagerly: bool = False) -> None:
        model = self.model if eagerly else self._called
        if self.optimizer is None:
            with torch.no_grad():
                for inputs in self._micro_batches():
                    model.forward(**inputs)  # the tracker's hooks fail on frozen weights
            return
        forward_backward(model, **self.inputs)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _micro_batches(self) -> list[dict[str, Tensor]]:
        count = runtime_of(self.model, "measure").execution.micro_batches
        return [{k: x.chunk(count)[n] for k, x in self.inputs.items()} for n in range(count)]

    def counted_peak_bytes(self) -> int:
        """Run a step that counts its tensors, for a device whose allocator doesn't."""
        tracker = MemTracker()
        tracker.track_external(self.model, *filter(None, [self.optimizer]), *self.inputs.values())
        with tracker:
            self(eagerly=True)
        return max(each["Total"] for each in tracker.get_tracker_snapshot("peak").values())


def measure(plan: PlanRecord) -> Measurement:
    """Call it on every rank. The module is compiled if the plan was priced so."""
    try:
        return _measure(plan)
    except torch.OutOfMemoryError as error:
        raise ShardplanError(
            f"the device ran out of memory ({str(error).splitlines()[0]}); plan with less --memory"
        ) from None


def _measure(plan: PlanRecord) -> Measurement:
    step, device = RandomStep(plan), this_device()
    is_cpu = device.type == "cpu"
    torch.set_float32_matmul_precision("high" if plan._context.request.tf32 else "highest")
    if plan._context.request.fuses_operators:
        step.compile()
    for _ in range(_WARM_UP_STEPS):
        step()
    if not is_cpu:
        torch.accelerator.reset_peak_memory_stats()
    seconds = statistics.median(timed(step) for _ in range(_TIMED_STEPS))
    peak = step.counted_peak_bytes() if is_cpu else torch.accelerator.max_memory_allocated()
    dist.all_reduce(most := torch.tensor(peak, device=device), dist.ReduceOp.MAX)
    name = "CPU" if is_cpu else torch.get_device_module(device.type).get_device_name()
    return Measurement(seconds, int(most), name)


def timed(step: Callable[[], object]) -> float:
    """Return the seconds from when all ranks are idle to when they are idle again."""

    def when_all_are_idle() -> float:
        dist.all_reduce(nothing := torch.zeros((), device=this_device()))
        nothing.item()  # which waits for the device
        return time.perf_counter()

    started = when_all_are_idle()
    step()
    return when_all_are_idle() - started


def _module_of(plan: PlanRecord) -> nn.Module:
    """It is on the meta device, so each rank makes only its own shards."""
    assert plan._context.config
    module: nn.Module = module_on_meta(plan._context.config, "measure")
    if adapters := plan._context.request.adapters:
        peft = require("peft", "transformers", "measuring a plan with adapters")
        layers = {name.rpartition(".lora_")[0] for name in plan.tensors if adapter_half(name)}
        settings = peft.LoraConfig(r=adapters.rank, target_modules=sorted(layers))
        module = peft.get_peft_model(module, settings, autocast_adapter_dtype=False)
    return module


def _random_inputs(plan: PlanRecord, model: Any) -> dict[str, Any]:
    """A step's whole batch, the same on every rank."""
    graph, config = runtime_of(model, "measure").execution.graph, model.config.get_text_config()
    generator, inputs = torch.Generator().manual_seed(0), {}
    for name in input_names(graph):
        (rows, *others), dtype = graph.tensors[name].shape, torch_dtype(graph.tensors[name].dtype)
        shape = (rows * plan.micro_batches, *others)
        if dtype.is_floating_point:
            inputs[name] = torch.randn(shape, generator=generator, dtype=dtype)
        else:
            is_text = name.endswith("ids") or model.can_generate()
            choices = config.vocab_size if is_text else config.num_labels
            inputs[name] = torch.randint(choices, shape, generator=generator)
    return {name: x.to(this_device()) for name, x in inputs.items()}

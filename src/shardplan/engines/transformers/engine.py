"""transformers' `Trainer`, before a backend is chosen. `trainer.py` has the common rules."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from shardplan.engines.transformers.backends import DDP, FSDP2, DeepSpeed, UnderBackend
from shardplan.engines.transformers.trainer import Trainer
from shardplan.request.backend import BACKENDS, Backend, BackendName
from shardplan.request.engine import Engine
from shardplan.request.recipe_engine import Fit, Run
from shardplan.request.request import Request
from shardplan.request.workload import Workload

_CLASSES: dict[BackendName, Callable[[Backend], UnderBackend]] = {
    "ddp": DDP,
    "fsdp2": FSDP2,
    "deepspeed": DeepSpeed,
}


@cache
def _under(backend: Backend | None) -> UnderBackend:
    assert backend
    return _CLASSES[backend.name](backend)


class Transformers(Trainer):
    """It passes each question that depends on the backend to that of the request."""

    def with_backend(self, backend: Backend) -> Engine:
        return _under(backend)

    def variants(self, request: Request) -> list[Request]:
        """One for each backend and ZeRO stage, whose buffers differ. Lower stages are simpler."""
        settings = request.backend or Backend(_usual_backend(request))
        names = BACKENDS if request.searches_backend else [settings.name]
        asked = range(4) if request.zero is None else [request.zero]
        every = [replace(settings, name=name, stage=stage) for stage in asked for name in names]
        possible = [each for each in every if _under(each).takes(request.offload)]
        return [replace(request, backend=each) for each in possible or every[-1:]]

    def refusals(self, workload: Workload) -> list[str]:
        return super().refusals(workload) or _under(workload.request.backend).lacks(workload)

    def fit(self, run: Run) -> Fit:
        loading = _under(run.workload.request.backend).loading_bytes(run.workload)
        room = run.workload.request.memory_limit_bytes
        return Fit(max(loading, run.peak_bytes), room, loading > run.peak_bytes)

    def remedies(self, run: Run) -> list[str]:
        if _can_load(run.workload):
            return super().remedies(run)
        return _under(run.workload.request.backend).ways_to_load(run.workload)

    def other_devices(self, run: Run) -> str:
        return super().other_devices(run) if _can_load(run.workload) else "devices with more memory"


def _can_load(workload: Workload) -> bool:
    """If not, neither a smaller step nor more devices help."""
    request = workload.request
    return _under(request.backend).loading_bytes(workload) <= request.memory_limit_bytes


def _usual_backend(request: Request) -> BackendName:
    is_sharded = request.zero or request.offload.optimizer or request.offload.parameters
    return "deepspeed" if is_sharded else "ddp"


ENGINE = Transformers()

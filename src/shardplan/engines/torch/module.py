"""Check that a module is a plan's, then copy it with every tensor where the plan puts it."""

import math
from collections import OrderedDict
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardplan.engines.matching import check_parameters
from shardplan.engines.sizes import input_names
from shardplan.engines.support import execution_plan
from shardplan.engines.torch.adapters import names_in
from shardplan.engines.torch.calls.agreement import refusing_together
from shardplan.engines.torch.calls.calls import Calls
from shardplan.engines.torch.calls.padding import Padding
from shardplan.engines.torch.calls.stand_in import StandIn, copy_with, is_from_transformers, like
from shardplan.engines.torch.engine import ENGINE
from shardplan.engines.torch.initial import Initializer
from shardplan.engines.torch.pretrained import Checkpoint, save_pretrained
from shardplan.engines.torch.running.forward import Forward
from shardplan.engines.torch.running.runtime import Runtime
from shardplan.engines.torch.shards.ranks import (
    Ranks,
    agreed_seed,
    check_world,
    choose_device,
    this_device,
    unobserved,
)
from shardplan.engines.torch.shards.weights import Weight
from shardplan.errors import ShardplanError, first_few
from shardplan.files import PathLike
from shardplan.layout.shares import has_empty_shards, tiled
from shardplan.result.execution_plan import ExecutionPlan
from shardplan.result.record import PlanRecord
from shardplan.result.restore import check_plan


def sharded(plan: PlanRecord, module: nn.Module, weights: PathLike | None = None) -> nn.Module:
    """Make the sharded copy. Nothing is sent before every rank's module has passed every check."""
    check_plan(plan)
    check_world(math.prod(plan.mesh) * plan.stages)
    choose_device()
    with refusing_together():
        stage = dist.get_rank() // math.prod(plan.mesh)
        execution = execution_plan(plan, ENGINE, stage, any_layout=True)
        if plan._context.request.adapters:
            execution.rename(names_in(module, execution.graph.tensors))
        _check_module(execution, module)
        calls = Calls(execution, StandIn(module, execution, this_device()))
        calls.check_default_call(module)
        checkpoint = None if weights is None else Checkpoint(weights, module)
    with unobserved():
        seed, ranks = agreed_seed(execution.fingerprint), Ranks.on(execution.mesh, plan.stages)
    parameters = [name for name, each in execution.graph.tensors.items() if each.parameter]
    holders = {name: execution.pipeline.stages_with(name) for name in parameters}
    for stages in sorted({tuple(each) for each in holders.values() if each[1:]}):
        ranks.across(stages)
    own = {name: Weight(ranks, execution, name) for name in holders if stage in holders[name]}
    copy = _placed(module, execution, ranks, own, Initializer(module, ranks, seed, checkpoint))
    names = list(calls.signature.parameters)
    padding = Padding.of(execution.graph, names, copy) if plan._context.config else None
    _take_over(copy, module, Runtime(copy, calls, ranks, own, seed, padding))
    return copy


def _placed(
    module: nn.Module,
    execution: ExecutionPlan,
    ranks: Ranks,
    weights: dict[str, Weight],
    initial: Initializer,
) -> nn.Module:
    """Copy the module, with None for the tensors of other stages."""
    inputs, planned = input_names(execution.graph), execution.graph.tensors
    pairs = {name for name, x in module.named_buffers() if x.is_complex()}  # as the plan has them

    def is_here(name: str, old: Tensor) -> bool:
        """A buffer goes with the parameters of the smallest part around it that has any."""
        if isinstance(old, nn.Parameter):
            return name in weights or name not in planned
        while name and name not in inputs:
            name = name.rpartition(".")[0]
            if beside := [id(x) for x in module.get_submodule(name).parameters()]:
                return not name or not own_ids.isdisjoint(beside)
        return name not in inputs or name in execution.tensors

    def placed(name: str, old: Tensor) -> Tensor | None:
        """A buffer is whole, unless it is so large that the plan takes it for an input."""
        shape, layout, dtype = tuple(old.shape), ranks.replicated, old.dtype
        if not is_here(name, old):
            initial.pass_on(name, old)
            return None
        new: Tensor
        if weight := weights.get(name):
            shard = initial.shard(name, old, weight.layout, weight.master_dtype, weight.is_on_host)
            new = weight.parameter(shard)
        elif name in inputs and name not in pairs:
            layout = tiled(shape, execution.tensors[name].copies["source"], ranks.sizes)
            new = ranks.dtensor(initial.shard(name, old, layout, dtype), shape, layout)
        else:
            new = initial.shard(name, old, layout, dtype)
        return like(old, new, old.requires_grad and bool(weight and weight.has_gradient))

    own_ids = {id(x) for name, x in module.named_parameters() if name in weights}
    with torch.inference_mode(False), torch.no_grad():
        copy = copy_with(module, placed)
    initial.warn_of_unset()
    return copy


def _take_over(copy: nn.Module, module: nn.Module, runtime: Runtime) -> None:
    forward, mesh = Forward(runtime), runtime.ranks.device_mesh
    vars(copy).update(forward=forward, from_share=forward.from_share, device_mesh=mesh)
    copy._forward_hooks, copy._forward_pre_hooks = OrderedDict(), OrderedDict()  # they are traced
    if any(map(is_from_transformers, module.modules())) and hasattr(module, "save_pretrained"):
        with unobserved():
            blank = copy_with(
                module, lambda _, x: like(x, torch.empty_like(x, device="meta"), False)
            )
        vars(copy)["save_pretrained"] = partial(save_pretrained, runtime, blank)
    vars(copy)["compile"] = partial(_compile_in_place, runtime)
    for name, part in copy.named_modules():
        if name and next(part.parameters(), None) is not None:
            vars(part)["forward"] = update_wrapper(partial(_refuse_a_part, name), part.forward)
        for method, refusal in _REFUSED_METHODS.items():
            if hasattr(part, method) and (part is copy or is_from_transformers(part)):
                vars(part)[method] = refusal


def _compile_in_place(runtime: Runtime, **settings: Any) -> None:
    nn.Module.compile(runtime.module, **settings)
    runtime.compiler = torch.compile(runtime.module, **settings).dynamo_ctx  # type: ignore[attr-defined]


def _refuse_a_part(name: str, *_: Any, **__: Any) -> NoReturn:
    raise ShardplanError(
        f"a plan runs the whole module, and not {name} alone; call that, or plan {name}"
    )


def _refuse_to_resize(*_: Any, **__: Any) -> NoReturn:
    raise ShardplanError(
        "a sharded module has its plan's shapes; resize the embeddings before planning"
    )


def _refuse_to_generate(*_: Any, **__: Any) -> NoReturn:
    raise ShardplanError(
        "a sharded module can't generate, since its plan has no KV cache; call its save_pretrained,"
        " and generate from that model, or serve it with a plan made with --decode"
    )


_REFUSED_METHODS = {"generate": _refuse_to_generate, "resize_token_embeddings": _refuse_to_resize}


def _check_optimizer(execution: ExecutionPlan) -> None:
    factored = (n for n, x in execution.tensors.items() if x.storage and x.storage.is_factored)
    layouts = {name: execution.pipeline.home(name).layout for name in factored}
    if split := [name for name, layout in layouts.items() if any(dim >= 0 for dim, _ in layout)]:
        raise ShardplanError(
            f"torch's Adafactor can't update a parameter that is split, as the plan has {split[0]};"
            " plan with another optimizer, or with --zero 0 --tp 1"
        )


def _check_module(execution: ExecutionPlan, module: nn.Module) -> None:
    parameters = dict(module.named_parameters())
    if done := [name for name, each in parameters.items() if isinstance(each, DTensor)]:
        raise ShardplanError(f"{done[0]} is sharded already; give to_torch the plain module")
    for name, x in parameters.items():
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            raise ShardplanError(
                f"{name} has a gradient hook; register it on the sharded module instead"
            )
    check_parameters(execution.graph, {name: tuple(x.shape) for name, x in parameters.items()})
    _check_optimizer(execution)
    empty = [
        name
        for name, each in execution.operators.items()
        if has_empty_shards(each.node.info.rule.sizes, each.strategy, execution.mesh.sizes)
    ]
    if empty:
        raise ShardplanError(
            f"PyTorch can't run {first_few(empty, 6)}, whose uneven splits leave a device nothing;"
            " plan with target='torch'"
        )

"""Check that a module is a plan's, then copy it with every tensor where the plan puts it."""

import inspect
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardplan.errors import ShardplanError, first_few
from shardplan.exporters.matching import check_parameters
from shardplan.exporters.sizes import input_names
from shardplan.exporters.torch.forward import Calls, Forward
from shardplan.exporters.torch.initial import Initial
from shardplan.exporters.torch.placements import dtensor_layout
from shardplan.exporters.torch.ranks import Ranks, agreed_seed, check_world, number_for, this_device
from shardplan.exporters.torch.twin import Twin, copy_with, is_from_transformers, like, unobserved
from shardplan.exporters.torch.weights import Weight, torch_dtype
from shardplan.layout.layout import at_end
from shardplan.layout.shares import has_empty_shards
from shardplan.planner.itinerary import Itinerary
from shardplan.planner.plan import Plan


def sharded(plan: Plan, module: nn.Module) -> nn.Module:
    """Nothing is sent before the module has passed every check."""
    itinerary = Itinerary(plan, "torch")
    check_world(itinerary.mesh)
    _check_module(itinerary, module)
    calls = Calls(itinerary, Twin(module, itinerary.graph, this_device()))
    _check_the_usual_call(calls, module)
    with unobserved():
        seed = agreed_seed(
            number_for(
                plan.mesh,
                plan._context.graph,
                plan._context.stages,
                plan._context.storages,
                plan.collectives,
            )
        )
        ranks = Ranks.on(itinerary.mesh)
    weights = {
        name: Weight(ranks, tensor, itinerary.tensors[name])
        for name, tensor in itinerary.graph.tensors.items()
        if tensor.parameter
    }
    initial, inputs = Initial(module, ranks, seed), input_names(itinerary.graph)

    def placed(name: str, old: Tensor) -> Tensor:
        """A buffer is whole, unless it is so large that the plan takes it for an input."""
        shape, layout, dtype = tuple(old.shape), ranks.replicated, old.dtype
        if weight := weights.get(name):
            layout, dtype = weight.layout, weight.master_dtype
        elif name in inputs:
            layout = dtensor_layout(itinerary.tensors[name], shape, ranks.sizes)
        shard = initial.shard(name, old, layout, dtype)
        new = ranks.dtensor(shard, shape, layout) if weight or name in inputs else shard
        return like(old, new, old.requires_grad and name in itinerary.trained)

    with torch.no_grad():
        copy = copy_with(module, placed)
    initial.warn_of_unset()
    forward = Forward(copy, calls, ranks, weights, seed)
    vars(copy).update(forward=forward, from_share=forward.from_share, device_mesh=ranks.device_mesh)
    copy._forward_hooks, copy._forward_pre_hooks = OrderedDict(), OrderedDict()  # they are traced
    copy.register_state_dict_pre_hook(forward.forget_weights)
    return copy


def _check_module(itinerary: Itinerary, module: nn.Module) -> None:
    parameters = dict(module.named_parameters())
    if done := [name for name, each in parameters.items() if isinstance(each, DTensor)]:
        raise ShardplanError(f"{done[0]} is sharded already; give to_torch the plain module")
    check_parameters(itinerary.graph, {name: tuple(x.shape) for name, x in parameters.items()})
    empty = [
        name
        for name, each in itinerary.operators.items()
        if has_empty_shards(each.node.info.rule.sizes, each.strategy, itinerary.mesh.sizes)
    ]
    if empty:
        raise ShardplanError(
            f"PyTorch can't run {first_few(empty, 6)}, whose uneven splits leave a device nothing;"
            " plan with target='torch'"
        )


def _check_the_usual_call(calls: Calls, module: nn.Module) -> None:
    """If the plan's inputs leave no doubt how it is called, its operators are checked now."""
    graph, declared = calls.itinerary.graph, calls.signature.parameters
    names = [name for name in input_names(graph) if name not in dict(module.named_buffers())]
    by_name = all(
        each.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD for each in declared.values()
    )
    is_plain = by_name and list(declared) == names
    if is_plain or (is_from_transformers(module) and declared.keys() >= set(names)):
        with unobserved():
            examples = {
                name: torch.empty(at_end(each.shape), dtype=torch_dtype(each.dtype), device="meta")
                for name, each in zip(names, map(graph.tensors.__getitem__, names), strict=True)
            }
        calls.bound(module, **examples)

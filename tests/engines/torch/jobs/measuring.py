"""What one rank of a fake process group sends and holds in a training step."""

from collections import Counter
from functools import cache

import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardplan as sp
from tests.engines.torch.jobs import models
from tests.engines.torch.jobs.training import tensors

KINDS = {"all_gather_into_tensor": "all_gather", "reduce_scatter_tensor": "reduce_scatter"}
KINDS |= {"all_reduce": "all_reduce", "all_to_all_single": "all_to_all"}


class Collectives(TorchDispatchMode):
    """Counts them by kind, group size and bytes. Any that DTensor issues are seen too."""

    def __init__(self):
        super().__init__()
        self.counts, self.launches = Counter(), 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented
        result, name = (
            function(*arguments, **keywords or {}),
            function.__name__.partition(".")[0].rstrip("_"),
        )
        if "c10d" in function.namespace and name not in ("wait_tensor", "_wrap_tensor_autograd"):
            size = _resolve_process_group(arguments[-1]).size()
            self.launches += 1
            pairs = zip(tree_leaves(arguments[0]), tree_leaves(result), strict=True)
            for x, y in pairs:  # a bucket's tensors share a launch
                self.counts[
                    KINDS[name.removesuffix("_coalesced")], size, max(x.nbytes, y.nbytes)
                ] += 1
        return result


def listed(plan):
    """The same counts, from a plan. A permute runs as an all-to-all with one partner."""
    counts = Counter()
    for each in plan.collectives:
        kind = each["kind"].replace("permute", "all_to_all")
        counts[kind, each["group_size"], each["bytes"]] += each["count"]
    return counts


def on_meta(config):
    with torch.device("meta"):
        return models.language_model(config)


@cache
def traced_on_meta(name):
    """A module that is large enough for its tensors to be all that counts, and its graph."""
    with torch.device("meta"):
        if name == "mlp":
            module, inputs = models.mlp(1024, 4096, 1024), {"input": torch.ones(8192, 1024)}
        else:
            config = transformers.ResNetConfig(depths=[1, 1, 1, 1], num_labels=1000)
            module = transformers.ResNetForImageClassification(config)
            inputs = {
                "pixel_values": torch.ones(256, 3, 224, 224),
                "labels": torch.ones(256).long(),
            }
    return module, sp.from_torch(module, (), inputs)


def inputs_for(plan, sharded):
    """Integers whole, and other inputs as this rank's share."""
    inputs = {}
    for name in plan.tensors.keys() & {"input", "pixel_values", "input_ids", "labels"}:
        shape, dtype = plan.tensors[name]["shape"], getattr(torch, plan.tensors[name]["dtype"])
        x = torch.zeros(shape, dtype=dtype, device=sharded.device_mesh.device_type)
        own = x[plan.share(name, torch.distributed.get_rank())]
        inputs[name] = sharded.from_share(name, own.clone()) if x.is_floating_point() else x
    return inputs


def step(module, inputs, optimizer, micro_batches=1, after_each=lambda: None):
    for _ in range(micro_batches):
        (tensors(module(**inputs))[0].to_local() * 2).sum().backward()  # a gradient with memory
        after_each()
    optimizer.step()
    optimizer.zero_grad()


def measured(plan, module):
    """A second step's collectives and peak. In the first, DTensor tries out whole tensors."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        sharded, tracker = sp.to_torch(plan, module), MemTracker()
        inputs = inputs_for(plan, sharded)
        optimizer = torch.optim.AdamW(sharded.parameters(), fused=True)
        step(sharded, inputs, optimizer, plan.micro_batches)
        tracker.track_external(sharded, optimizer, *inputs.values())
        with tracker, Collectives() as seen:  # it takes another call only after a reset
            step(sharded, inputs, optimizer, plan.micro_batches, tracker.reset_mod_stats)
    return seen.counts, max(each["Total"] for each in tracker.get_tracker_snapshot("peak").values())

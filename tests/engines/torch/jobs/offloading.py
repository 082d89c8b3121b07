"""What each rank runs under a plan that offloads, and a stand-in for a GPU with its own memory."""

import copy
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardplan as sp
from shardplan.engines.torch import initial
from shardplan.engines.torch import module as placing
from shardplan.engines.torch.kernels import attention
from shardplan.engines.torch.shards import ranks
from tests.engines.torch.jobs.steps import batch, built, train_alike

DEVICE, HOST = torch.device("meta"), torch.device("cpu")


class Copies(TorchDispatchMode):
    """Counts the bytes between the device and the host. No collective may read the host's."""

    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace:
            tensors = (x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
            assert all(x.device == DEVICE for x in tensors), function
        result = function(*arguments, **keywords or {})
        if function.namespace == "shardplan" and arguments[0].device != result.device:
            self.bytes += result.nbytes
        return result


def with_adapters(module, **settings):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", **settings)
    return peft.get_peft_model(module, config, autocast_adapter_dtype=False)


def compare(plan, rank=0):
    """Three steps of `forward_backward`, with adapters if they have a rank."""
    module, plain = built("llama")
    if rank:
        module = with_adapters(module, r=rank, lora_alpha=1, init_lora_weights=False)
        plain = copy.deepcopy(module).double()
    train_alike(sp.to_torch(plan, module), plain, [batch() for _ in range(3)])


@contextmanager
def on_a_fake_gpu():
    """Fake tensors on the meta device refuse to mix with a CPU's, as a GPU's do."""

    def fused(query, key, value, mask, dropout, is_causal, scale, enable_gqa):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, dropout, is_causal, attn_mask=mask, scale=scale)[0]

    replaced = [
        (ranks, "this_device", lambda: DEVICE),
        (placing, "this_device", lambda: DEVICE),
        (placing, "agreed_seed", lambda _: 0),
        (attention, "functional", mock.Mock(scaled_dot_product_attention=fused)),
        (initial, "seeded", lambda *_: nullcontext()),
        (torch, "autocast", _Idle),
        (torch.distributed, "batch_isend_irecv", lambda _: []),
        (import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda _: None),
    ]
    with ExitStack() as stack:
        for owner, name, value in replaced:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))


class _Idle(nullcontext):
    def __init__(self, *_, **__):
        super().__init__()


def measured(plan, module, rows, length, in_a_loop=False):
    """The device's peak and the host's in a second step, and the bytes that it copies."""
    with on_a_fake_gpu():
        sharded, tracker = sp.to_torch(plan, module), MemTracker()
        ids = torch.zeros(rows, length, dtype=torch.long, device=DEVICE)
        trained = [x for x in sharded.parameters() if x.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)

        def step():
            for part in ids.chunk(plan.micro_batches) if in_a_loop else ():
                sharded.forward(input_ids=part, labels=part).loss.to_local().backward()
            if not in_a_loop:
                sp.forward_backward(sharded, input_ids=ids, labels=ids)
            sp.clip_grad_norm_(sharded, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        step()
        tracker.track_external(sharded, optimizer, ids)
        with tracker, Copies() as copies:
            step()
    peaks = tracker.get_tracker_snapshot("peak")
    return peaks[DEVICE]["Total"], peaks[HOST]["Total"], copies.bytes


def kept_by_a_compiler(plan, module, rows, length):
    """The tensors that a compiled call keeps for its backward pass."""
    kept = []

    def partition(*given, **named):
        forward, backward = min_cut_rematerialization_partition(*given, **named)
        kept.extend(node.meta.get("val") for node in backward.graph.find_nodes(op="placeholder"))
        return forward, backward

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=nop, partition_fn=partition)
    with on_a_fake_gpu():
        sharded = sp.to_torch(plan, module)
        ids = torch.zeros(rows, length, dtype=torch.long, device=DEVICE)
        compiled = torch.compile(sharded, fullgraph=True, backend=backend)
        compiled(input_ids=ids, labels=ids).loss.to_local().backward()
    assert all(x.grad._local_tensor.device == HOST for x in sharded.parameters())
    return [x for x in kept if isinstance(x, torch.Tensor)]

"""The peak memory of real training steps of transformers' models, by torch's memory tracker.

A step is the one that `Trainer` takes with `bf16=True`, and FSDP2 is applied as accelerate does.
"""

import copy
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from unittest import mock

import shardplan as sp


@dataclass(frozen=True)
class Setting:
    """`micro_batch` counts pairs under DPO. With more than one device, FSDP2 shards the model."""

    seq: int
    micro_batch: int = 1
    micro_batches: int = 1
    lora: int | None = None
    recompute: str = "none"
    objective: str = "sft"
    devices: int = 1
    precision: str | None = None
    optimizer: str = "adamw"

    def __str__(self):
        plain = vars(Setting(0))
        return ", ".join(f"{key} {x}" for key, x in vars(self).items() if x != plain[key])


def predicted_bytes(path, setting):
    batch = setting.devices * setting.micro_batch * setting.micro_batches
    flags = ("micro_batch", "lora", "recompute", "objective", "precision", "optimizer")
    return sp.estimate(
        sp.load(path, batch=batch, seq=setting.seq),
        sp.Cluster.preset("h100", setting.devices),
        target="transformers",
        backend="fsdp2" if setting.devices > 1 else "ddp",
        **{flag: getattr(setting, flag) for flag in flags},
    ).peak_memory_bytes


def tracked_bytes(path, setting, *, fake):
    """`fake` tensors have sizes and no values, so a model of any size takes no memory."""
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with ExitStack() as stack:
        if setting.devices > 1:
            group = {"rank": 0, "world_size": setting.devices, "store": FakeStore()}
            torch.distributed.init_process_group("fake", **group)
            stack.callback(torch.distributed.destroy_process_group)
        mesh = setting.devices > 1 and torch.distributed.init_device_mesh("cpu", (setting.devices,))
        if fake:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            _without_reading_values(stack)
        model, reference = _models(path, setting, mesh)
        trained = [each for each in model.parameters() if each.requires_grad]
        # With fake tensors, DTensor would make whole ones to infer the optimiser's shapes from.
        shards = [each._local_tensor.detach() for each in trained] if mesh else trained
        optimizer, tracker = _optimizer(shards, setting), _tracker()
        tracker.track_external(*model.parameters(), *(reference.parameters() if reference else ()))
        with tracker:
            for _ in range(2):  # the first step makes the optimiser's state
                for _ in range(setting.micro_batches):
                    _loss(model, reference, setting).backward()
                for shard, parameter in zip(shards, trained, strict=True) if mesh else ():
                    shard.grad, parameter.grad = parameter.grad._local_tensor, None
                optimizer.step()
                optimizer.zero_grad()
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def _tracker():
    """Its figures for each module need every parameter to be trained, so they are turned off."""
    from torch.distributed._tools.mem_tracker import MemTracker

    tracker = MemTracker()
    for hook in ("_pre_fw_hook", "_post_fw_hook", "_pre_bw_hook", "_post_bw_hook"):
        setattr(tracker, hook, lambda *_: None)
    return tracker


def _without_reading_values(stack):
    """With real ids, transformers sees no packing or padding, and so makes no mask."""
    for name, answer in {"find_packed_sequence_indices": None, "is_tracing": False}.items():
        stack.enter_context(mock.patch(f"transformers.masking_utils.{name}", return_value=answer))


def _models(path, setting, mesh):
    import peft
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    config = transformers.AutoConfig.from_pretrained(path, use_cache=False)
    dtype = torch.float32 if setting.precision == "bf16-autocast" else torch.bfloat16
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    model.tie_weights()
    has_copy = setting.objective == "dpo" and not setting.lora
    reference = copy.deepcopy(model).requires_grad_(False).eval() if has_copy else None
    if setting.recompute == "full":
        model.activation_checkpointing_enable({"use_reentrant": False})
    whole = model
    if setting.lora:
        adapters = peft.LoraConfig(r=setting.lora, target_modules="all-linear")
        with mock.patch("torch.nn.Module._apply", _converted):
            whole = peft.get_peft_model(model, adapters)
    for each in filter(None, (reference, model)) if mesh else ():
        _shard(each, whole if each is model else each, mesh)
    return whole, reference


def _converted(module, convert, recurse=True):
    """`Module.to` can't swap a fake parameter that something else refers to."""
    for parameter in module.parameters():
        parameter.data = convert(parameter.data)
    return module


def _shard(model, root, mesh):
    import torch
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for parameter in model.parameters():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    narrow = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    options, embedding = {"mesh": mesh, "mp_policy": narrow}, model.get_input_embeddings()
    is_tied = model.lm_head.weight is embedding.weight
    for part in (*model.model.layers, *([] if is_tied else [embedding])):
        fully_shard(part, **options, reshard_after_forward=True)
    tail = [model.model.norm, *([embedding] if is_tied else []), model.lm_head]
    fully_shard(tail, **options, reshard_after_forward=False)
    fully_shard(root, **options)


def _optimizer(trained, setting):
    import torch
    from transformers.optimization import Adafactor

    if setting.optimizer == "adafactor":
        return Adafactor(trained, lr=1e-5, scale_parameter=False, relative_step=False)
    return torch.optim.AdamW(trained, fused=True)


def _loss(model, reference, setting):
    """Under DPO the policy runs first, as in TRL, and its logits wait while the reference runs."""
    import torch

    is_dpo = setting.objective == "dpo"
    ids = torch.zeros((1 + is_dpo) * setting.micro_batch, setting.seq, dtype=torch.long)

    def run(module, **given):
        with torch.autocast("cpu", torch.bfloat16):
            return module(input_ids=ids, **given)

    def margins(outputs):
        scores = outputs.logits.float().log_softmax(-1).gather(-1, ids[..., None])
        return torch.sub(*scores.sum((1, 2)).chunk(2))

    if not is_dpo:
        return run(model, labels=ids).loss
    policy = margins(outputs := run(model))
    with torch.no_grad(), nullcontext() if reference else model.disable_adapter():
        frozen = margins(run(reference or model))
    del outputs
    return -torch.nn.functional.logsigmoid(0.1 * (policy - frozen)).mean()

"""What each rank runs to load, save and resume, by hand and through `Trainer`."""

import copy
import os
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict as states

import shardplan as sp
from tests.engines.torch.jobs.steps import TOLERANCE, assert_same, batch, built, train_alike
from tests.engines.torch.jobs.training import assert_close


def assert_equal_files(folder, plain, load=transformers.AutoModelForCausalLM.from_pretrained):
    loaded = load(folder).state_dict()
    assert loaded.keys() == plain.state_dict().keys()
    for name, x in plain.state_dict().items():
        assert_close(loaded[name], x, TOLERANCE, name)


def load_and_save(name, plan, folder):
    module, plain = built(name)
    if dist.get_rank() == 0:
        module.save_pretrained(folder / "first", max_shard_size="20KB")
    dist.barrier()
    with torch.device("meta"):
        blank = built(name)[0]
    sharded = sp.to_torch(plan, blank, weights=folder / "first")
    train_alike(sharded, plain, [batch()])
    sharded.save_pretrained(folder / "second")
    assert_equal_files(folder / "second", plain)


def resume(plans, folder):
    """One step under each plan, with the state carried over, against one device's steps."""
    (module, plain), by_name = (
        built("llama"),
        states.StateDictOptions(flatten_optimizer_state_dict=True),
    )
    reference = torch.optim.AdamW(plain.parameters(), lr=1e-2, eps=1e-3)
    for number, plan in enumerate(plans):
        model, inputs = sp.to_torch(plan, module), batch()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
        if number:
            weights, moments = states.get_state_dict(model, optimizer, options=by_name)
            checkpoint.load(
                {"model": weights, "optimizer": moments}, checkpoint_id=folder / f"{number - 1}"
            )
            states.set_state_dict(
                model,
                optimizer,
                model_state_dict=weights,
                optim_state_dict=moments,
                options=by_name,
            )
        sp.forward_backward(model, **inputs), plain(**inputs).loss.backward()
        for each in (optimizer, reference):
            each.step(), each.zero_grad()
        assert_same(model, plain, lambda x: x, "the value")
        weights, moments = states.get_state_dict(model, optimizer, options=by_name)
        checkpoint.save(
            {"model": weights, "optimizer": moments}, checkpoint_id=folder / f"{number}"
        )


def texts(count):
    lengths = torch.randint(3, 17, (count,), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": [(7 * n + k * k) % 50 for k in range(m)]} for n, m in enumerate(lengths)]


def collated(examples):
    rows = [torch.tensor(each["input_ids"]) for each in examples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def trainer_for(module, plan, folder, **settings):
    """Each step takes 4 ranks x 2 accumulated batches x 1 example, in order."""
    place = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": 4}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}  # the group exists, so they go unused
    with mock.patch.dict(os.environ, {key: str(x) for key, x in place.items()}):
        args = transformers.TrainingArguments(
            folder, use_cpu=True, per_device_train_batch_size=1, gradient_accumulation_steps=2,
            per_device_eval_batch_size=2, learning_rate=1e-2, adam_epsilon=1e-3, max_grad_norm=0.5,
            lr_scheduler_type="constant", train_sampling_strategy="sequential", num_train_epochs=1,
            save_steps=1, disable_tqdm=True, **settings,
        )  # fmt: skip
        data = {"train_dataset": texts(20), "eval_dataset": texts(8), "data_collator": collated}
        return sp.Trainer(module, args, plan, **data)


def compare_trainer(plans, has_adapters, folder):
    """Three steps, of which the last is short; then the last two again, under the second plan."""
    module, load = built("llama")[0].double(), transformers.AutoModelForCausalLM.from_pretrained
    if has_adapters:
        import peft

        base, settings = copy.deepcopy(module), peft.LoraConfig(r=2, init_lora_weights=False)
        module = peft.get_peft_model(module, settings, autocast_adapter_dtype=False)

        def load(folder):
            return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)

    plain = copy.deepcopy(module)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-2, eps=1e-3, weight_decay=0)
    for start in range(0, 20, 8):
        plain(**collated(texts(20)[start : start + 8])).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad()
    trainer = trainer_for(module, plans[0], folder)
    trainer.train()
    assert_same(module, plain, lambda x: x, "the given model's value")
    assert_same(trainer.model, plain, lambda x: x, "the value")
    expected = plain(**collated(texts(8)))
    assert_close(
        torch.tensor(trainer.evaluate()["eval_loss"]), expected.loss, TOLERANCE, "the loss"
    )
    logits = torch.tensor(trainer.predict(texts(8)).predictions)
    assert_close(logits[:, :3], expected.logits[:, :3], TOLERANCE, "the logits")
    trainer.save_model(folder / "final")
    assert_equal_files(folder / "final", plain, load)
    trainer = trainer_for(module, plans[1] or trainer.plan, folder / "again")
    trainer.train(str(folder / "checkpoint-1"))
    assert_same(trainer.model, plain, lambda x: x, "the resumed value")

"""`Trainer` in one process, against transformers' own, over other heads and collators."""

import copy

import pytest

import shardplan as sp

pytestmark = pytest.mark.engine

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
T5 = {"vocab_size": 40, "d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
T5 |= {"dropout_rate": 0, "pad_token_id": 2, "decoder_start_token_id": 2}
# A model's class, its config, and an example's label from its number.
HEADS = {
    "classes": ("LlamaForSequenceClassification", SIZES | {"num_labels": 3}, lambda n: n % 3),
    "scores": (
        "BertForSequenceClassification",
        SIZES | NO_DROPOUT | {"num_labels": 1},
        lambda n: n / 7,
    ),
    "texts": ("T5ForConditionalGeneration", T5, lambda n: [3 + n] * (1 + n % 4)),
}


@pytest.fixture
def transformers(engine):
    dist = engine("torch.distributed")
    engine("peft")
    yield engine("transformers")
    if dist.is_initialized():
        dist.destroy_process_group()


def examples(label):
    ids = ([3 + (5 * n + k) % 30 for k in range(2 + 3 * n % 7)] for n in range(7))
    return [{"input_ids": row, "labels": label(n)} for n, row in enumerate(ids)]


def collated(rows):
    import torch

    def padded(key, fill):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(x[key]) for x in rows], True, fill)

    batch = {"input_ids": padded("input_ids", 2)}
    if "labels" in rows[0]:
        is_text = isinstance(rows[0]["labels"], list)
        batch["labels"] = (
            padded("labels", -100) if is_text else torch.tensor([x["labels"] for x in rows])
        )
    return batch | {"attention_mask": (batch["input_ids"] != 2).long()}


def trainer_of(kind, transformers, module, data, folder, **others):
    """The second step's batch is short."""
    settings = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "optim": "sgd"}
    settings |= {"learning_rate": 0.1, "num_train_epochs": 1, "save_steps": 1, "use_cpu": True}
    args = transformers.TrainingArguments(folder, disable_tqdm=True, **settings)
    return kind(module, args, train_dataset=data, **{"data_collator": collated} | others)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.sample(0, 1)
def test_it_trains_and_predicts_as_transformers_does(transformers, engine, tmp_path, head):
    torch, (name, config, label) = engine("torch"), HEADS[head]
    kind, data = getattr(transformers, name), examples(label)
    plain = kind(kind.config_class(**config, use_cache=False))
    module = copy.deepcopy(plain)
    theirs = trainer_of(transformers.Trainer, transformers, plain, data, tmp_path / "theirs")
    theirs.train()
    ours = trainer_of(sp.Trainer, transformers, module, data, tmp_path / "ours")
    ours.train()
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    losses = [each.evaluate(data)["eval_loss"] for each in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    if head != "texts":
        unlabelled = [{"input_ids": each["input_ids"]} for each in data]
        predicted = [each.predict(unlabelled).predictions for each in (ours, theirs)]
        torch.testing.assert_close(*predicted, rtol=1e-3, atol=1e-5)
    with pytest.raises(sp.ShardplanError, match="give Trainer this dataset when you make it"):
        ours.evaluate([data[0] | {"input_ids": [3] * 20}])


def test_adapters_on_the_meta_device_start_idle_and_resume_their_dropout(
    transformers, engine, tmp_path
):
    torch, peft = engine("torch"), engine("peft")
    config = transformers.LlamaConfig(**SIZES, use_cache=False)
    (plain := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path / "base")
    data = [each | {"labels": each["input_ids"]} for each in examples(int)]

    def trainer(folder, plan=None):
        with torch.device("meta"):
            settings = peft.LoraConfig(r=2, lora_dropout=0.5)
            module = peft.get_peft_model(transformers.LlamaForCausalLM(config), settings)
        given = {"plan": plan, "weights": tmp_path / "base"}
        return trainer_of(sp.Trainer, transformers, module, data, tmp_path / folder, **given)

    first = trainer("first")
    assert first.evaluate(data[:4])["eval_loss"] == pytest.approx(
        plain(**collated(data[:4])).loss.item(), rel=1e-5
    )
    first.train()
    (second := trainer("second", first.plan)).train(str(tmp_path / "first/checkpoint-1"))
    states = [
        {k: x.full_tensor() for k, x in each.model.named_parameters()} for each in (first, second)
    ]
    torch.testing.assert_close(*states)


def test_it_trains_on_images_with_a_frozen_tower(transformers, engine, tmp_path):
    """An example has no image, one or two."""
    from tests.engines.torch.jobs import families

    torch, (module, plain) = engine("torch"), families.built("qwen3_vl")
    whole = families.batch(images=True, rows=7)
    parts = whole["pixel_values"].split([24, 0, 12, 16, 12, 12, 16])
    grids = whole["image_grid_thw"].split([1, 0, 2, 1, 1, 2, 1])
    data = [
        {key: x[row : row + 1] for key, x in whole.items()}
        | {"pixel_values": parts[row], "image_grid_thw": grids[row]}
        for row in range(7)
    ]

    def joined(rows):
        return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}

    for kind, model in ((sp.Trainer, module), (transformers.Trainer, plain)):
        model.model.visual.blocks.requires_grad_(False)
        trainer = trainer_of(kind, transformers, model, data, tmp_path, data_collator=joined)
        trainer.train()
    for ours, theirs in zip(module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs.float(), atol=1e-4, rtol=0)

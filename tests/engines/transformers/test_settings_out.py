"""Each export passes its tool's own loader, and reads back to the figures of its verdict."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import yaml

import shardplan as sp
from shardplan.importers.huggingface.builtin import BUILT_IN, published_config, published_id
from shardplan.units import show_bytes, show_seconds

pytestmark = pytest.mark.usefixtures("without_advice")

SIZES = ["--batch", 8, "--seq", 128, "--micro-batch", 2]
RECIPES = [
    "--zero 3 --offload optimizer,parameters,activations --fused-loss",
    "--backend fsdp2 --lora 8:q_proj,v_proj --weights nf4 --optimizer adamw_8bit --recompute full",
    "--backend ddp",
    "--backend fsdp2 --offload optimizer,parameters",
    "--backend fsdp2 --precision bf16-pure --optimizer muon",
    "--backend fsdp2 --lora 8 --weights nf4 --objective dpo",
    "--zero 2 --offload optimizer --precision fp16-mixed --no-dp-overlap",
    "--zero 1 --optimizer muon",
    "--zero 3 --lora 4:model.layers.0.mlp --offload parameters",
    "--zero 2 --precision fp32 --optimizer sgd --objective dpo --fused-loss",
    "--backend ddp --precision bf16-autocast --optimizer adamw_8bit",
    "--backend ddp --lora 8 --weights int8 --precision fp16-mixed",
    "--backend ddp --precision fp32 --no-dp-overlap",
]


@pytest.fixture
def export(command):
    """Exports `plan.json` to the file `out`, and gives the verdict."""

    def run(tool):
        status, _, verdict = command("export", "plan.json", "--to", tool, "--output", "out")
        assert status == 0, verdict
        return verdict

    return run


def loaded_by_accelerate(engine):
    """It refuses an unknown key only at the top, so the others are held to its launcher's flags."""
    config = engine("accelerate.commands.config.config_args").load_config_from_file("out")
    flags = vars(engine("accelerate.commands.launch").launch_command_parser().parse_args(["x.py"]))
    assert {*config.fsdp_config, *config.deepspeed_config} <= flags.keys()
    return config


def loaded_by_deepspeed(engine):
    return engine("deepspeed.runtime.config").DeepSpeedConfig("out")


def loaded_by_axolotl(engine):
    """Its schema passes over unknown keys, so they are looked for here."""
    schema = engine("axolotl.utils.schemas.config").AxolotlInputConfig
    content = yaml.safe_load(Path("out").read_text())
    assert content.keys() - schema.model_fields.keys() <= {"liger_fused_linear_cross_entropy"}
    config = schema(**yaml.safe_load(Path("out").read_text()))
    if config.fsdp_config:
        assert content["fsdp_config"].keys() <= type(config.fsdp_config).model_fields.keys()
    if config.deepspeed:
        zero = engine("deepspeed.runtime.zero.config").DeepSpeedZeroConfig
        zero(**config.deepspeed["zero_optimization"])
    return config


LOADERS = {
    "accelerate": loaded_by_accelerate,
    "deepspeed": loaded_by_deepspeed,
    "axolotl": loaded_by_axolotl,
}


def read_back(estimate, verdict):
    """With the flags that the verdict gives, which must lead to its figures."""
    flags = shlex.split(re.search(r"^  --settings FILE(.*)", verdict, re.MULTILINE)[1])
    plan, warnings = estimate("--settings", "out", *flags)
    needed = max(plan["peak_memory_bytes"], plan["private"]["fit"][0])
    assert f"Predicted step: {show_seconds(plan['step_seconds'])}." in verdict
    assert f"Predicted memory: {show_bytes(needed)} of" in verdict
    assert not warnings
    return plan


@pytest.mark.engine
@pytest.mark.sample(*range(9))
@pytest.mark.parametrize("tool", LOADERS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_an_export_loads_and_reads_back(engine, estimate, export, tool, recipe):
    flags = "--target", "transformers", *SIZES, *recipe.split()
    plan, _ = estimate(*flags, "--output", "plan.json")
    verdict = export(tool)
    again = read_back(estimate, verdict)
    if "again for" not in " ".join(verdict.split()):
        for key in ("step_seconds", "peak_memory_bytes", "host_memory_bytes", "recipe"):
            assert again[key] == plan[key]
    assert again["trained_parameter_count"] == plan["trained_parameter_count"]
    LOADERS[tool](engine)


@pytest.mark.engine
def test_deepspeed_finds_what_was_planned(engine, estimate, export):
    estimate("--target", "transformers", *SIZES, *RECIPES[0].split(), "--output", "plan.json")
    assert "own figures" in export("deepspeed")
    config = loaded_by_deepspeed(engine)
    zero = config.zero_config
    assert (zero.stage, zero.offload_optimizer.device, zero.offload_param.device) == (
        3,
        "cpu",
        "cpu",
    )
    assert (config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps) == (2, 2)
    assert (config.optimizer_name, zero.reduce_bucket_size) == ("adamw", 128**2)


@pytest.mark.engine
@pytest.mark.sample(1)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_trainers_arguments_are_its_own(engine, estimate, export, recipe):
    transformers, _ = engine("transformers"), engine("peft")
    estimate("--target", "transformers", *SIZES, *recipe.split(), "--output", "plan.json")
    export("transformers")
    names = runpy.run_path("out")
    arguments = names["TRAINING_ARGUMENTS"]
    assert arguments.keys() <= transformers.TrainingArguments.__dataclass_fields__.keys()
    transformers.training_args.OptimizerNames(arguments.get("optim", "sgd"))
    assert ("LORA_CONFIG" in names) == ("--lora" in recipe)
    if "nf4" in recipe:  # or else FSDP2 couldn't shard it
        quantization = names["MODEL_ARGUMENTS"]["quantization_config"]
        assert str(quantization.bnb_4bit_quant_storage) == "torch.bfloat16"


def test_axolotl_has_no_master_weights_under_fsdp2(estimate, export):
    plan, _ = estimate("--target=transformers", "--backend=fsdp2", *SIZES, "--output=plan.json")
    verdict = export("axolotl")
    assert "no float32 masters" in " ".join(verdict.split())
    ours, theirs = (each["memory_bytes_by_kind"] for each in (plan, read_back(estimate, verdict)))
    assert 2 * theirs["optimizer"] == ours["optimizer"]


@pytest.mark.sample(0)
@pytest.mark.parametrize("target", ["--target=transformers --backend=ddp", "--target=torch", ""])
def test_another_plan_is_planned_again(command, model, estimate, export, target):
    words = "plan", model, "--cluster=a100-80gb:2", "--batch=2", "--seq=128", *target.split()
    assert command(*words, "--output", "plan.json")[0] == 0
    verdict = export("deepspeed")
    assert "planned again for DeepSpeed" in " ".join(verdict.split())
    assert read_back(estimate, verdict)["private"]["request"]["backend"]["name"] == "deepspeed"


def test_deepspeeds_verdict_is_not_in_its_json(command, estimate):
    estimate("--target=transformers", "--zero=2", "--output=plan.json")
    _, output, verdict = command("export", "plan.json", "--to", "deepspeed")
    assert json.loads(output)["zero_optimization"]["stage"] == 2
    assert 'deepspeed="FILE"' in verdict and "torchrun --nproc-per-node 2" in verdict


def test_no_file_is_replaced_silently(command, estimate):
    estimate("--target=transformers", "--output=plan.json")
    (path := Path("mine.yml")).write_text("base_model: mine\n")
    words = "export", "plan.json", "--to=axolotl", "--output", path
    status, _, errors = command(*words)
    assert (status, path.read_text()) == (2, "base_model: mine\n") and "--overwrite" in errors
    with pytest.raises(sp.ShardplanError, match="overwrite=True"):
        sp.Plan.load("plan.json").export("axolotl", path)
    assert command(*words, "--overwrite")[0] == 0 and "sequence_len" in path.read_text()
    assert "replaced mine.yml" in command("export", "plan.json", "--to=iopddl", "--output", path)[2]


@pytest.mark.parametrize("name", ["no", "a: b\nrl: dpo # '\"$(x)\u2028é"])
def test_a_models_name_stays_text(model, name):
    graph = sp.load(model, batch=2, seq=64)
    graph.name = name
    plan = sp.estimate(graph, sp.Cluster.preset("a100-80gb", 2), target="transformers")
    content = yaml.safe_load(plan.export("axolotl"))
    assert content["base_model"] == name and "rl" not in content


def test_a_glob_stays_one_word_in_the_shell(estimate, export):
    estimate("--target=transformers", "--freeze", "model.layers.[0]*", "--output=plan.json")
    verdict = export("accelerate")
    assert "--freeze 'model.layers.[0]*'" in verdict
    read_back(estimate, verdict)


def test_a_built_in_name_becomes_an_id_of_the_same_model():
    ids = {name: published_id(name) for name in BUILT_IN}
    assert ids["llama3-8b"] == "meta-llama/Llama-3.1-8B"
    for name, model_id in ids.items():
        assert (
            not model_id or published_config(model_id)["model_type"] == BUILT_IN[name]["model_type"]
        )


@pytest.mark.parametrize(
    ("verb", "target", "tool"),
    [("estimate", "transformers", "axolotl"), ("plan", "megatron", "megatron")],
)
def test_a_micro_batch_may_be_a_devices_whole_share(command, model, export, verb, target, tool):
    sizes = "--batch=1", "--micro-batch=1", "--seq=64", "--output=plan.json"
    assert command(verb, model, "--cluster=h100:1", "--target", target, *sizes)[0] == 0
    export(tool)


def test_a_dpo_export_counts_pairs_and_names_what_fuses_its_loss(estimate, export):
    estimate(
        "--target=transformers", "--objective=dpo", "--fused-loss", *SIZES, "--output=plan.json"
    )
    assert "TRL 1.21" in " ".join(export("transformers").split())
    assert "on 8 pairs of 2 x 128 tokens" in Path("out").read_text()

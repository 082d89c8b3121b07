"""Settings files as people have them are priced like the flags that mean the same."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import shardplan as sp
from shardplan.engines.transformers.settings.choosing import Choice
from shardplan.engines.transformers.settings.reading import read_settings
from shardplan.graph.rewrites.adapters import Adapters
from shardplan.request.backend import Backend

pytestmark = pytest.mark.usefixtures("without_advice")

SAMPLES = Path(__file__).parent / "samples"
CLUSTER = sp.Cluster.preset("a100-80gb", 2)
AXOLOTL = "base_model: x/y\nsequence_len: 64\nmicro_batch_size: 2\n"
LORA = AXOLOTL + "adapter: lora\nlora_r: 4\n"
FSDP = "distributed_type: FSDP\nfsdp_config:\n  "
BATCH = '{"train_batch_size": %d, "train_micro_batch_size_per_gpu": 4%s}'
ZERO = '{"zero_optimization": {%s}}'


def saved(*texts):
    names = [f"file{number}" for number in range(len(texts))]
    for name, text in zip(names, texts, strict=True):
        Path(name).write_text(text)
    return names


@pytest.fixture
def chosen(model):
    """What some files' texts and some flags come to."""
    graph = sp.load(model, batch=4, seq=64)
    return lambda *texts, **flags: Choice(read_settings(saved(*texts)), flags, graph, CLUSTER)


def figures(plan):
    return plan.step_seconds, plan.peak_memory_bytes, plan.host_memory_bytes


DEEPSPEED = Backend("deepspeed", reduce_bucket_size=2 * 10**8, max_live_parameters=5 * 10**8)
QLORA = {"lora": Adapters(32, ("q_proj", "v_proj"), has_dropout=True), "weights": "nf4"}


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        ("zero3.json", {"backend": DEEPSPEED, "zero": 3, "offload": "optimizer"}),
        ("fsdp.yaml", {"backend": "fsdp2", "recompute": "full"}),
        ("qlora.yml", QLORA | {"optimizer": "adamw_8bit", "recompute": "full"}),
    ],
)
def test_a_file_is_priced_as_its_flags(model, sample, options):
    graph = sp.load(model, batch=16, seq=1024)
    plan = sp.estimate(graph, CLUSTER, settings=SAMPLES / sample, micro_batch=2)
    typed = sp.estimate(graph, CLUSTER, target="transformers", micro_batch=2, **options)
    assert figures(plan) == figures(typed) and plan.settings["unmodelled"] == []
    plan.save("plan.json")
    assert sp.Plan.load("plan.json").settings == plan.settings


@pytest.mark.parametrize("sample", ["zero3.json", "fsdp.yaml", "qlora.yml"])
def test_a_file_from_windows_reads_the_same_under_any_name(tmp_path, sample):
    text = (SAMPLES / sample).read_text()
    (path := tmp_path / "settings.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    theirs, ours = read_settings(path).values, read_settings(SAMPLES / sample).values
    assert {k: each.value for k, each in theirs.items()} == {k: e.value for k, e in ours.items()}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (ZERO % '"stage": 2, "cpu_offload": true', {"zero": 2, "offload": "optimizer"}),
        (ZERO % '"stage": "2", "offload_param": {"device": "cpu"}', {"offload": "none"}),
        (ZERO % '"stage": 2', {"dp_overlap": False}),
        (
            '{"zero_optimization": true, "fp16": {"enabled": true}}',
            {"zero": 1, "precision": "fp16-mixed"},
        ),
        (
            '{"bfloat16": {"enabled": false}, "train_batch_size": 4}',
            {"zero": 0, "precision": "fp32"},
        ),
        ('{"train_batch_size": 4.0, "gradient_accumulation_steps": 2}', {"micro_batch": 1}),
        ("distributed_type: NO\nmixed_precision: no", {"zero": 0, "precision": None}),
        (
            "distributed_type: MULTI_GPU\nfp16: true",
            {"precision": "bf16-autocast", "compute": "float16"},
        ),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {}", {"zero": 2}),
        (FSDP + "fsdp_sharding_strategy: 2", {"backend": Backend("fsdp2", 3, keeps_gathered=True)}),
        (FSDP + "fsdp_sharding_strategy: NO_SHARD", {"backend": Backend("ddp", 0)}),
        (
            AXOLOTL + "fsdp: [full_shard, offload]",
            {"offload": "optimizer,parameters", "precision": "bf16-pure"},
        ),
        (AXOLOTL + "deepspeed: {zero_optimization: {stage: 1}}", {"zero": 1}),
        (
            AXOLOTL + "gradient_checkpointing: unsloth",
            {"offload": "activations", "recompute": "full"},
        ),
        (
            AXOLOTL + "chunked_cross_entropy: true\nrl: dpo",
            {"fused_loss": None, "objective": "dpo"},
        ),
        (AXOLOTL + "plugins: [a.CutCrossEntropyPlugin]\nrl: dpo", {"fused_loss": None}),
        (AXOLOTL + "dpo_use_liger_kernel: true\nrl: dpo", {"fused_loss": True}),
        (
            LORA.replace("lora\n", "qlora\n")
            + "fsdp_config: {cpu_ram_efficient_loading: true}\nqlora_sharded_model_loading: true",
            {"backend": Backend("fsdp2", 3, quantizes_in_turn=True)},
        ),
        (AXOLOTL + "dpo_use_liger_kernel: true", {"fused_loss": None}),
        (AXOLOTL + "plugins: [a.CutCrossEntropyPlugin]", {"fused_loss": True}),
        (AXOLOTL + "plugins: [a.LigerPlugin]\nliger_cross_entropy: yes", {"fused_loss": True}),
        (AXOLOTL + "liger_fused_linear_cross_entropy: true", {"fused_loss": None}),
        (
            LORA + "load_in_8bit: true",
            {"lora": Adapters(4, ("q_proj", "v_proj")), "weights": "int8"},
        ),
        (LORA + "lora_target_linear: true\nlora_dropout: 0.0", {"lora": Adapters(4)}),
        (
            LORA + r"lora_target_modules: '.*\.(up|down)_proj'",
            {"lora": Adapters(4, ("up_proj", "down_proj"))},
        ),
    ],
)
def test_old_and_other_spellings(chosen, text, options):
    found = chosen(text).options
    assert {keyword: found.get(keyword) for keyword in options} == options


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (ZERO % '"stage": 3, "offload_optimizer": {"device": "nvme"}', "offload_optimizer.device"),
        (ZERO % '"stage": 3, "offload_param": {"device": "cpu"}', "offload_param.device"),
        (ZERO % '"stage": 3, "zero_hpz_partition_size": 8', "zero_hpz_partition_size"),
        ('{"train_batch_size": 4, "optimizer": {"type": "Lamb"}}', "optimizer.type"),
        (FSDP + "fsdp_version: 1", "fsdp_version"),
        (FSDP + "fsdp_version: 2\nparallelism_config: {parallelism_config_cp_size: 2}", "cp_size"),
        (LORA + "lora_modules_to_save: [embed_tokens, lm_head]", "lora_modules_to_save"),
        (LORA + "lora_target_modules: [q_proj, embed_tokens]", "embed_tokens"),
        (AXOLOTL + "tensor_parallel_size: 2\ncontext_parallel_size: 1", "tensor_parallel_size"),
        (AXOLOTL + "optimizer: lion_8bit", "lion_8bit"),
        (AXOLOTL + "rl: grpo", "rl"),
        (AXOLOTL + "rl: dpo\nchunked_cross_entropy: true", "does nothing under rl: dpo"),
        (AXOLOTL + "chunked_cross_entropy: true", "holds the 16-bit logits"),
        (AXOLOTL + "plugins: [a.LigerPlugin]\nliger_cross_entropy: yes", "holds the 16-bit logits"),
        (LORA + "rl: dpo\nrl_adapter_ref_model: true", "a second whole model"),
        (LORA + "lora_exclude_modules: [v_proj]", "lora_exclude_modules"),
    ],
)
def test_a_key_that_is_not_modelled_is_named(chosen, text, key):
    (named,) = chosen(text).unmodelled
    assert key in named and "file0" in named


def test_flags_override_the_files(chosen):
    text = (SAMPLES / "zero3.json").read_text()
    options = chosen(text, zero=0).options
    assert (options["backend"], options["offload"]) == (replace(DEEPSPEED, stage=0), "none")
    assert chosen(text, backend="fsdp2", offload="none").options["backend"].name == "fsdp2"
    assert chosen(LORA + "lora_dropout: 0.1", lora="8").options["lora"] == Adapters(8, (), True)


def test_files_combine_and_name_each_other(chosen):
    shutil.copy(SAMPLES / "zero3.json", ".")
    launcher = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: zero3.json"
    for texts in ([launcher], [AXOLOTL + "deepspeed: configs/zero3.json"], [LORA, launcher]):
        assert chosen(*texts).options["backend"] == replace(DEEPSPEED, stage=3)
    inline = "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 1}"
    choice = chosen(ZERO % '"stage": 2', inline, micro_batch=1)
    assert choice.options["zero"] == 2
    assert choice.warnings == [
        "zero_optimization.stage in file0 overrides deepspeed_config.zero_stage in file1"
    ]


def test_axolotls_file_gives_the_model_and_the_sizes(command, model):
    (path,) = saved(LORA.replace("x/y", model) + "gradient_accumulation_steps: 3\ntiled_mlp: true")
    status, output, errors = command("estimate", "--cluster=a100-80gb:2", "--settings", path)
    assert (status, errors) == (0, "warning: not modelled: tiled_mlp: true in file0\n")
    summary = " ".join(output.split())
    assert "12 x 64 tokens" in summary and "Not modelled: tiled_mlp" in summary
    assert "--to accelerate, deepspeed, axolotl or transformers" in summary


def test_typed_sizes_win_without_a_warning(estimate):
    plan, warnings = estimate("--settings", *saved(AXOLOTL), "--batch=8", "--seq=32")
    assert (plan["private"]["graph"]["tokens"], plan["micro_batches"], warnings) == (256, 2, "")


def test_in_python_the_graphs_sizes_rule(model):
    with pytest.warns(UserWarning) as caught:
        plan = sp.estimate(sp.load(model, batch=2, seq=32), CLUSTER, settings=saved(AXOLOTL))
    warnings = " ".join(str(each.message) for each in caught)
    assert "batch=4" in warnings and "seq=64" in warnings and plan.micro_batches == 1


def test_what_is_absent_names_its_flag(estimate):
    plan, warnings = estimate("--settings", SAMPLES / "fsdp.yaml", cluster="a100-80gb:4")
    assert "give --seq" in warnings and "give --micro-batch" in warnings
    assert "num_processes in" in warnings and "2 devices, and the cluster has 4" in warnings
    assert plan["settings"]["assumed"] == ["--optimizer adamw", "no --lora"]


@pytest.mark.parametrize(
    ("texts", "flag", "message"),
    [
        ([""], "", "not a settings file"),
        (["- a\n- b"], "", "not a settings file"),
        ([json.dumps({"model_type": "llama"})], "", "not a settings file"),
        (['{"zero_optimization": {"stage": 3'], "", "cut short"),
        (['{"zero_optimization": {} /* stage'], "", "cut short"),
        (["base_model: [a\nb: c"], "", "line 2"),
        (["base_model: !!python/name:os.getcwd"], "", "line 1"),
        ([ZERO % '"stage": 4'], "", "zero_optimization.stage is 4; use 0, 1, 2 or 3"),
        ([ZERO % '"stage": "auto"'], "", "give --zero"),
        ([ZERO % '"reduce_bucket_size": -1'], "", "reduce_bucket_size is -1"),
        ([ZERO % '"offload_optimizer": "cpu"'], "", "offload_optimizer is cpu; give keys"),
        ([BATCH % (64, ', "gradient_accumulation_steps": 2')], "", "set it to 16 or to auto"),
        ([BATCH % (12, "")], "", "x 2 devices makes 8"),
        ([AXOLOTL + "adapter: lora"], "", "give --lora"),
        ([AXOLOTL + "load_in_4bit: true"], "", "add adapter"),
        ([AXOLOTL + "deepspeed: absent.json"], "", "with another --settings, or its stage"),
        ([AXOLOTL + "gradient_accumulation_steps: 1.5"], "", "is 1.5; use a whole number"),
        ([AXOLOTL + "gradient_checkpointing: maybe"], "", "gradient_checkpointing is maybe"),
        ([LORA + "lora_target_modules: '('"], "", "is no regex"),
        ([LORA + "lora_target_modules: [wq]"], "", "names no linear layer"),
        ([FSDP + "fsdp_version: 2", ZERO % ""], "", "give only one"),
        ([AXOLOTL], "--target=megatron", "leave out --target megatron"),
        ([AXOLOTL], "--batch=3", "give --batch"),
        ([AXOLOTL], "--output=file0", "would replace an input"),
    ],
)
def test_bad_settings_are_refused_in_words(command, model, texts, flag, message):
    settings = [f"--settings={name}" for name in saved(*texts)]
    status, _, errors = command("estimate", model, "--cluster=h100:2", *settings, *flag.split())
    assert status == 2 and message in errors


def test_a_model_is_needed(command):
    for words in ([], ["--settings", SAMPLES / "fsdp.yaml"]):
        status, _, errors = command("estimate", "--cluster=h100:2", *words)
        assert status == 2 and "MODEL" in errors

"""PyTorch modules and `.pt2` files, against what torch itself says of them."""

import json
import subprocess
import sys
import zipfile

import pytest

import shardplan as sp
from shardplan.importers.huggingface.builtin import BUILT_IN
from shardplan.importers.tracing import translation
from tests.importers.real_models import MODELS, MORE_MODELS, build
from tests.models import LLAMA, h100, saved

pytestmark = pytest.mark.engine

REAL = MODELS | MORE_MODELS
SMALL = ("AutoModelForCausalLM", LLAMA | {"tie_word_embeddings": True}, {"input_ids": (8, 64)})


@pytest.fixture
def torch(engine):
    return engine("torch")


@pytest.fixture
def model(torch, engine):
    return lambda *arguments, **more: build(torch, engine("transformers"), *arguments, **more)


@pytest.fixture
def module_of(torch):
    def make(function):
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

            def forward(self, x):
                return self.second(function(self.first(x)))

        return Net()

    return make


@pytest.fixture
def mismatches(monkeypatch):
    """Every node whose shapes we failed to infer as the framework did, constant ones too."""
    labels, stand_in = [], translation._unknown
    monkeypatch.setattr(
        translation, "_unknown", lambda label, *rest: labels.append(label) or stand_in(label, *rest)
    )
    return labels


@pytest.mark.parametrize("name", [name for name in REAL if name != "mixtral"])
@pytest.mark.sample(0, 3, 6, 9)
def test_a_real_model_plans_with_no_fallback(model, mismatches, name):
    module, inputs = model(REAL[name], training=name in ("resnet50", "bert", "gpt2", "t5"))
    plan = sp.plan(sp.from_torch(module, inputs), h100(8), mesh="8", memory="75GiB")
    assert mismatches == plan.fallbacks == []
    assert plan.parameter_count == sum(each.numel() for each in module.parameters())
    assert plan.trained_parameter_count > 0.9 * plan.parameter_count
    assert plan.baselines["data parallel"]["step_seconds"] and plan.gap <= 0.01


def test_mixtrals_only_unknown_nodes_become_grouped_products(model, mismatches):
    module, inputs = model(MODELS["mixtral"])
    plan = sp.plan(sp.from_torch(module, inputs), h100(8), mesh="8")
    assert mismatches == ["aten.histc", "aten._grouped_mm", "aten._grouped_mm"] * 2
    assert plan.fallbacks == []
    count = sum(each.numel() for each in module.parameters())
    assert plan.parameter_count == plan.trained_parameter_count == count
    assert plan.baselines["data parallel"]["step_seconds"] and plan.gap <= 0.01


@pytest.mark.parametrize("name", ["llama3-8b", "qwen3-8b", "gpt2", "mixtral-8x7b", "qwen3-30b-a3b"])
@pytest.mark.sample(0, 3)
def test_a_traced_model_plans_like_its_config(model, tmp_path, name):
    shapes = {"input_ids": (16, 1024), "labels": (16, 1024)}
    module, inputs = model(("AutoModelForCausalLM", BUILT_IN[name], shapes))
    path = saved(tmp_path, BUILT_IN[name] | {"num_hidden_layers": 2})
    traced, built = (
        sp.plan(graph, h100(32), mesh="4x8")
        for graph in (sp.from_torch(module, inputs), sp.load(path, batch=16, seq=1024))
    )
    assert traced.step_seconds == pytest.approx(built.step_seconds, rel=0.01)
    assert traced.peak_memory_bytes == pytest.approx(built.peak_memory_bytes, rel=0.01)
    matmuls = [name for name, each in built.operators.items() if each["type"] == "MatMul"]
    assert all(
        traced.operators[name]["splits"] == built.operators[name]["splits"] for name in matmuls
    )


def test_a_padding_mask_leaves_attention_causal_with_its_own_kv_heads(model):
    module, inputs = model((*SMALL[:2], {"input_ids": (8, 64), "attention_mask": (8, 64)}))
    nodes = sp.from_torch(module, inputs).nodes
    info = next(node.info for node in nodes if node.name == "model.layers.1.self_attn")
    assert info.causal and info.inputs == ((8, 64, 256), (8, 64, 64), (8, 64, 64))


def test_a_saved_program_gives_the_modules_graph_without_torch(torch, model, tmp_path):
    module, inputs = model(SMALL)
    module.model.norm.weight.requires_grad = False
    torch.export.save(torch.export.export(module, (), inputs), tmp_path / "model.pt2")
    live, stored = sp.from_torch(module, inputs), sp.load(tmp_path / "model.pt2")
    assert (stored.nodes, stored.tensors) == (live.nodes, live.tensors)
    trained = {t.name: t.requires_grad for t in stored.tensors.values() if t.parameter}
    assert trained == {name: each.requires_grad for name, each in module.named_parameters()}
    script = "import sys, shardplan; shardplan.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt2"], check=True)


def test_pickles_in_an_archive_are_never_opened(torch, module_of, tmp_path):
    program = torch.export.export(module_of(torch.relu), (torch.zeros(8, 64),))
    torch.export.save(program, tmp_path / "whole.pt2")
    with (
        zipfile.ZipFile(tmp_path / "whole.pt2") as whole,
        zipfile.ZipFile(tmp_path / "bare.pt2", "w") as bare,
    ):
        for name in whole.namelist():
            bare.writestr(name, whole.read(name) if name.endswith(".json") else b"not a pickle")
    assert sp.load(tmp_path / "bare.pt2").nodes == sp.from_torch(program).nodes


def test_a_damaged_archive_is_named(torch, module_of, command, tmp_path):
    program = torch.export.export(module_of(torch.relu), (torch.zeros(8, 64),))
    torch.export.save(program, tmp_path / "net.pt2")
    content = (tmp_path / "net.pt2").read_bytes()
    for damaged in (
        b"",
        content[:100],
        content[:-100],
        content.replace(b"tensor_values", b"x" * 13),
    ):
        (tmp_path / "net.pt2").write_bytes(damaged)
        status, _, errors = command("plan", tmp_path / "net.pt2", "--cluster", "h100:2")
        assert status == 2 and "net.pt2: cut short or damaged" in errors


def test_symbolic_sizes_become_dynamic_dimensions(torch, model, mismatches, command, tmp_path):
    module, inputs = model(SMALL)
    sizes = {0: 4 * torch.export.Dim("batch", min=2, max=16), 1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, (), inputs, dynamic_shapes={"input_ids": sizes})
    torch.export.save(program, tmp_path / "net.pt2")
    words = ["plan", tmp_path / "net.pt2", "--cluster", "h100:8", "--mesh", "4x2", "--json"]
    assert "give --dim input_ids_1=" in command(*words)[2]
    plan = json.loads(command(*words, "--dim", "input_ids_1=[32,512,32]")[1])
    assert mismatches == [] and plan["tensors"]["lm_head"]["shape"] == [64, 512, 512]
    assert plan["smallest_step_seconds"] < plan["step_seconds"]
    assert all(each["splits"][0][0] <= 4 for each in plan["operators"].values())
    live = sp.from_torch(program, dims={"input_ids_1": (32, 512, 32)})
    assert sp.plan(live, h100(8), mesh="4x2").step_seconds == plan["step_seconds"]


def test_control_flow_and_shapes_that_depend_on_data_are_refused(torch, module_of, capsys):
    for function, message in [
        (lambda x: x if x.sum() > 0 else -x, r"test_torch\.py:\d+.*depends on data.*torch\.where"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "node cond.*control flow"),
        (lambda x: x[x[:, 0] > 0], "node index.*shape depends on the data"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.from_torch(module_of(function), (torch.zeros(8, 64),))
    assert "def forward" not in capsys.readouterr().err


def test_a_custom_operator_runs_unsplit_until_it_is_declared(torch, module_of, monkeypatch):
    @torch.library.custom_op("tests::shimmer", mutates_args=())
    def shimmer(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    shimmer.register_fake(torch.empty_like)
    arguments = module_of(shimmer), (torch.zeros(8, 64),)
    with pytest.warns(UserWarning, match="tests.shimmer"):
        assert sp.plan(sp.from_torch(*arguments), h100(2)).fallbacks == ["shimmer"]
    monkeypatch.setitem(translation.FAMILIES, "Shimmer", sp.OperatorInfo)  # removed afterwards
    del translation.FAMILIES["Shimmer"]

    class Shimmer(sp.OperatorInfo):
        def declare(self):
            return self.infer_rule("rows width -> rows width", whole=["width"])

    plan = sp.plan(sp.from_torch(*arguments), h100(2), pins={"shimmer": [[2, 1]]})
    assert plan.fallbacks == [] and plan.operators["shimmer"]["type"] == "Shimmer"
    with pytest.raises(sp.ShardplanError, match=r"node shimmer.*\(2, 8, 64\)"):
        sp.from_torch(arguments[0], (torch.zeros(2, 8, 64),))


def test_no_grad_and_autocast_regions_are_followed(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = torch.nn.Linear(64, 32), torch.nn.Linear(64, 32)

        def forward(self, x):
            with torch.no_grad():
                target = self.teacher(x)
            with torch.autocast("cpu", torch.bfloat16):
                guess = self.student(x)
            return torch.nn.functional.mse_loss(guess.float(), target)

    with pytest.warns(UserWarning, match="no gradient reaches teacher.weight, teacher.bias"):
        plan = sp.plan(sp.from_torch(Net(), torch.zeros(8, 64)), h100(1))
    assert (plan.parameter_count, plan.trained_parameter_count) == (2 * 65 * 32, 65 * 32)
    assert [plan.tensors[name]["dtype"] for name in ("teacher", "student")] == [
        "float32",
        "bfloat16",
    ]


def test_torchs_own_layers(torch, mismatches):
    nn = torch.nn
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, batch_first=True), 2)
    layers = [nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8), nn.PReLU(8), nn.Upsample(scale_factor=2)]
    image = nn.Sequential(*layers, nn.ConvTranspose2d(8, 4, 2, 2), nn.PixelShuffle(2), nn.Flatten())
    for module, example in [
        (encoder, torch.zeros(8, 16, 64)),
        (image, torch.zeros(8, 3, 10, 10)),
        (nn.EmbeddingBag(4096, 64, sparse=True), torch.zeros(8, 5, dtype=torch.long)),
    ]:
        plan = sp.plan(sp.from_torch(module, example), h100(4), mesh="4")
        assert plan.trained_parameter_count == sum(each.numel() for each in module.parameters())
    assert mismatches == []


def test_a_config_with_no_builder_goes_through_transformers(torch, engine, tmp_path):
    content = LLAMA | {"model_type": "olmo2", "auto_map": {"AutoModel": "code.Model"}}
    (tmp_path / "code.py").write_text("raise SystemExit('the repository ran')")
    plan = sp.plan(sp.load(saved(tmp_path, content), batch=4, seq=32), h100(2))
    module, _ = build(
        torch, engine("transformers"), ("AutoModelForCausalLM", LLAMA | {"model_type": "olmo2"}, {})
    )
    assert plan.parameter_count == sum(each.numel() for each in module.parameters())
    assert list(plan.operators)[-2:] == ["lm_head", "loss"]
    with pytest.raises(sp.ShardplanError, match=r"unknown model_type 'mine'.*never run"):
        sp.load(saved(tmp_path, content | {"model_type": "mine"}))

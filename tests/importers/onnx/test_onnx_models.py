"""Files that torch's exporters write, against the modules that they came from."""

from collections import Counter

import pytest

import shardplan as sp
from shardplan.sizes import Range, ranges
from tests.importers.onnx.onnx_files import parameters, results, types
from tests.importers.real_models import MODELS, build
from tests.models import LLAMA, h100

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore")]

SMALL_LLAMA = ("AutoModelForCausalLM", LLAMA, {"input_ids": (8, 128)})


@pytest.fixture(scope="module")
def torch(engine):
    engine("onnxscript")
    return engine("torch")


def export(torch, module, inputs, path, **options):
    program = torch.onnx.export(
        module, (), kwargs=inputs, dynamo=True, optimize=False, verbose=False, **options
    )
    program.save(path, include_initializers=False, keep_initializers_as_inputs=True)
    return path


@pytest.fixture(scope="module", params=[name for name in MODELS if name != "mixtral"])
def real(request, engine, torch, tmp_path_factory):
    module, inputs = build(torch, engine("transformers"), MODELS[request.param])
    path = tmp_path_factory.mktemp("onnx") / f"{request.param}.onnx"
    return module, export(torch, module, inputs, path)


@pytest.mark.sample(0, 3)
def test_a_real_model_plans_with_no_fallback(real):
    module, path = real
    graph = sp.load(path)
    plan = sp.plan(graph, h100(8), time_limit=5)
    assert not plan.fallbacks
    assert plan.parameter_count == sum(each.numel() for each in module.parameters())
    named = {n: tuple(x.shape) for n, x in module.named_parameters(remove_duplicate=False)}
    assert parameters(graph).items() <= named.items()
    matmuls = {node.name for node in graph.nodes if node.info.type in ("MatMul", "Conv")}
    assert matmuls <= dict(module.named_modules()).keys()
    assert "Softmax" not in types(graph)


@pytest.mark.sample(0, 3)
def test_every_node_has_the_shape_that_onnx_infers(engine, real):
    onnx = engine("onnx")
    model = onnx.shape_inference.infer_shapes(onnx.load(real[1]), data_prop=True)
    described = {each.name: each.type for each in (*model.graph.value_info, *model.graph.output)}
    names = [name for node in model.graph.node for name in node.output]
    theirs = {n: described[n].tensor_type for n in names if described[n].HasField("tensor_type")}
    del model.graph.value_info[:], model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in theirs)
    for (name, tensor), value in zip(theirs.items(), results(model), strict=True):
        assert value.dtype == onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, name
        for size, own in zip(tensor.shape.dim, value.shape, strict=tensor.HasField("shape")):
            assert not size.HasField("dim_value") or size.dim_value == own, name


@pytest.mark.parametrize("opset", [20, 23])
@pytest.mark.sample(0)
def test_a_llama_has_the_operators_that_it_has_from_torch(engine, torch, tmp_path, opset):
    module, inputs = build(torch, engine("transformers"), SMALL_LLAMA)
    ours = sp.load(export(torch, module, inputs, tmp_path / "llama.onnx", opset_version=opset))

    def operators(graph):
        flags = ("causal", "heads", "transpose_b")
        return Counter(
            (node.name, node.info.type, node.info.inputs[0], *map(node.info.attributes.get, flags))
            for node in graph.nodes
        )

    assert operators(ours) == operators(sp.from_torch(module, (), inputs))


def test_dynamic_sizes_take_their_ranges_from_torch(engine, torch, tmp_path):
    module, inputs = build(torch, engine("transformers"), SMALL_LLAMA, layers=1)
    sizes = torch.export.Dim("batch", min=2, max=64), torch.export.Dim("seq", min=16, max=256)
    path = export(torch, module, inputs, tmp_path / "m.onnx", dynamic_shapes={"input_ids": sizes})
    graph = sp.load(path, dims={"batch": [8, 32, 8]})
    found = ranges(graph.tensors[graph.outputs[0]].shape)
    assert found == [Range("batch", 8, 32, 8), Range("seq", 16, 256)]
    assert [node.info.causal for node in graph.nodes if node.info.type == "Attention"] == [True]


@pytest.mark.parametrize("dynamo", [True, False])
def test_optimised_files_keep_names_and_tied_weights(torch, tmp_path, dynamo):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(100, 32)
            layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
            self.blocks = torch.nn.Sequential(layer, torch.nn.LayerNorm(32))

        def forward(self, ids):
            return self.blocks(self.table(ids)) @ self.table.weight.T

    module, ids, path = Tied().eval(), torch.zeros(8, 16, dtype=torch.long), tmp_path / "m.onnx"
    for each in module.parameters() if dynamo else ():  # its optimiser merges equal weights
        torch.nn.init.normal_(each)
    torch.onnx.export(module, (ids,), path, dynamo=dynamo, verbose=False)
    graph = sp.load(path)
    assert sp.plan(graph, h100(2)).parameter_count == sum(x.numel() for x in module.parameters())
    assert {"table.weight", "blocks.0.linear1.weight", "blocks.1.bias"} <= parameters(graph).keys()
    assert "blocks.0.linear1" in graph.tensors
    assert types(graph).count("Attention") == 1

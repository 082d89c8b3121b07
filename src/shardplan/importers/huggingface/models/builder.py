"""The graph of a described language model, in bfloat16, ending in a mean cross-entropy loss."""

import string
from typing import Any

from shardplan.errors import ShardplanError
from shardplan.graph.graph import Graph
from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.models.description import Model
from shardplan.importers.huggingface.models.layers import add_layer, read_streams
from shardplan.importers.huggingface.models.modules import Modules
from shardplan.importers.huggingface.models.vision import image_features, tower_parameters


def build(model: Model, name: str, batch: int, seq: int, image_tokens: int = 0) -> Graph:
    """`image_tokens` are those of each sequence that come from its vision tower."""
    graph = Graph(name, tokens=batch * seq)
    add, ids = Modules(graph, model.inputs_first), graph.input("input_ids", (batch, seq), "int64")
    images, idle = _images(model, graph, batch, seq, image_tokens), dict(model.idle)
    x = _embedded(model, add, ids)
    if images:
        x = add.op("PlaceImages", f"{model.name}.place_images", x, images[0], "image_places")
    for number, layer in enumerate(model.layers):
        add.layer, module = number, f"{model.name}.{model.layers_name}.{number}"
        if model.layer_inputs:
            add.layer_inputs[number] = _layer_input(model, add, module)
        x = add_layer(layer, add, module, x, model.norm, model.streams)
        if number + 1 < len(images):  # what the tower's tapped layers give follows the first ones
            operands = x, images[number + 1], "image_places"
            x = add.op("PlaceImages", f"{module}.add_images", *operands, add=True)
    if model.streams > 1:
        x = read_streams(add, f"{model.name}.hc_head", x, model.norm, model.streams, is_last=True)
    x = add.norm(f"{model.name}.{model.last_norm}", x, model.norm)
    if not model.tied:
        add.parameter(f"{model.head}.weight", model.vocabulary, model.hidden)
    logits = _logits(model, add, x)
    if model.tower and not images:
        idle |= tower_parameters(model.tower)
    for parameter, shape in idle.items():
        add.parameter(parameter, *shape)
    labels = graph.input("labels", ids.shape, ids.dtype)
    _add_further_tokens(
        model, add, x, add.op("CrossEntropy", "loss", logits, labels, training_only=True)
    )
    return graph


def _table(model: Model) -> str:
    return f"{model.name}.{model.embedding}"


def _head_weight(model: Model) -> str:
    return f"{_table(model) if model.tied else model.head}.weight"


def _images(model: Model, graph: Graph, batch: int, seq: int, tokens: int) -> list[Tensor]:
    if not tokens:
        return []
    if not model.tower:
        raise ShardplanError(
            "images are priced only for the vision towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5;"
            " leave out --image-tokens, or build the model and use from_torch"
        )
    if tokens > seq:
        raise ShardplanError(
            f"a sequence of {seq:,} tokens can't hold {tokens:,} of images; raise --seq"
        )
    graph.input("image_places", (batch, seq), "int64")
    return image_features(model.tower, graph, batch, tokens)


def _embedded(model: Model, add: Modules, ids: Tensor) -> Any:
    name = model.name

    def looked_up(module: str, rows: int, width: int) -> Any:
        y = add.embedding(module, ids, rows, width)
        return add.scaled(f"{module}.mul", y, width**0.5) if model.scaled_embedding else y

    x = looked_up(_table(model), model.vocabulary, model.hidden)
    if model.position_embedding:
        places = add.graph.constant("position_ids", (1, ids.shape[1]), "int64")
        y = add.embedding(
            f"{name}.{model.position_embedding}", places, model.positions, model.hidden
        )
        x = add.op("Add", f"{name}.add_positions", x, y)
    if model.layer_inputs:
        (rows, width), count = model.layer_inputs, len(model.layers)
        own = looked_up(f"{name}.embed_tokens_per_layer", rows, count * width)
        y = add.linear(f"{name}.per_layer_model_projection", x, count * width)
        y = add.scaled(f"{name}.scale_projection", y, model.hidden**-0.5)
        y = add.norm(f"{name}.per_layer_projection_norm", y, model.norm, count)
        y = add.op("Add", f"{name}.add_layer_inputs", y, own)
        add.scaled(f"{name}.layer_inputs", y, 0.5**0.5)
    if model.streams > 1:
        x = add.op("Concat", f"{name}.streams", *[x] * model.streams, axis=2)
    return x


def _layer_input(model: Model, add: Modules, layer: str) -> Any:
    """Cut a layer's own embedding from those of all the layers."""
    every, width = add.graph.tensors[f"{model.name}.layer_inputs"], model.layer_inputs[1]
    begin, end = (0, 0, add.layer * width), (*every.shape[:2], (add.layer + 1) * width)
    return add.op("Slice", f"{layer}.input", every, begin=begin, end=end)


def _logits(model: Model, add: Modules, x: Tensor) -> Any:
    name = model.head
    x = add.op("MatMul", name, x, _head_weight(model), transpose_b=True)
    x = add.biased(name, x) if model.head_bias else x
    if model.logit_cap:
        x = add.op(
            "Tanh", f"{name}.tanh", add.op("Div", f"{name}.div", x, scalars=(None, model.logit_cap))
        )
        x = add.scaled(f"{name}.mul", x, model.logit_cap)
    return x


def _add_further_tokens(model: Model, add: Modules, x: Tensor, loss: Tensor) -> None:
    """As DeepSeek-V3 does: each head is one more layer, between the model's own two tables.

    It reads the last hidden state and the next token's embedding. Its names have no number, so it
    stays with the output head, as it does in Megatron-LM.
    """
    graph, norm = add.graph, model.norm
    ids = graph.tensors["input_ids"]
    for letter in string.ascii_lowercase[: model.further_tokens]:
        name = f"mtp.{letter}"
        shifted = graph.input(f"{name}.input_ids", ids.shape, ids.dtype)
        embedded = add.op("Embedding", f"{name}.embed_tokens", f"{_table(model)}.weight", shifted)
        both = add.norm(f"{name}.enorm", embedded, norm), add.norm(f"{name}.hnorm", x, norm)
        x = add.linear(
            f"{name}.eh_proj", add.op("Concat", f"{name}.concat", *both, axis=2), model.hidden
        )
        x = add.norm(f"{name}.norm", add_layer(model.layers[-1], add, name, x, norm), norm)
        logits = add.op("MatMul", f"{name}.lm_head", x, _head_weight(model), transpose_b=True)
        labels = graph.input(f"{name}.labels", ids.shape, ids.dtype)
        own = add.op("CrossEntropy", f"{name}.loss", logits, labels, training_only=True)
        loss = add.op("Add", f"{name}.add_loss", loss, own)

"""The graph of a vision tower. Each sequence has its own row of patches."""

import math
from typing import Any

from shardplan.graph.graph import Graph
from shardplan.graph.parts import Tensor
from shardplan.importers.huggingface.models.description import VisionTower
from shardplan.importers.huggingface.models.feed_forward import mlp
from shardplan.importers.huggingface.models.layers import add_layer
from shardplan.importers.huggingface.models.modules import Modules
from shardplan.layout.layout import Shape

CORNERS = 4  # a patch's position is interpolated between so many rows of the table


def image_features(tower: VisionTower, graph: Graph, batch: int, tokens: int) -> list[Tensor]:
    """Add the tower. Return its tokens, and then those from each tapped layer."""
    add, name, patches = Modules(graph), tower.name, (batch, tokens * tower.merged)
    pixels = graph.input("pixel_values", (*patches, math.prod(tower.patch)))
    path = f"{name}.patch_embed.proj"
    weight = add.parameter(f"{path}.weight", tower.hidden, *tower.patch)
    weight = add.op("Reshape", f"{path}.reshape", weight, shape=(tower.hidden, pixels.shape[2]))
    x = add.op("MatMul", path, pixels, weight, transpose_b=True)
    x = add.biased(path, x) if tower.patch_bias else x
    if tower.positions:
        corners = graph.input("patch_corners", (*patches, CORNERS), "int64")
        y = add.embedding(f"{name}.pos_embed", corners, tower.positions, tower.hidden)
        y = add.op("Mul", f"{name}.weigh", y, graph.input("corner_weights", (*corners.shape, 1)))
        x = add.op("Add", f"{name}.add_positions", x, add.op("ReduceSum", f"{name}.sum", y, axis=2))

    def merged(module: str, y: Tensor, *, norms_first: bool) -> Any:
        norm = f"{module}.{tower.merger_norm}"
        y = add.norm(norm, y, tower.norm) if norms_first else y
        shape = batch, tokens, tower.merged * tower.hidden
        y = add.op("Reshape", f"{module}.reshape", y, shape=shape)
        return mlp(
            tower.merger,
            add,
            module,
            y if norms_first else add.norm(norm, y, tower.norm),
            tower.outputs,
        )

    tapped = {}
    for number, layer in enumerate(tower.layers):
        x = add_layer(layer, add, f"{name}.blocks.{number}", x, tower.norm)
        if number in tower.taps:
            module = f"{name}.deepstack_merger_list.{tower.taps.index(number)}"
            tapped[number] = merged(module, x, norms_first=False)
    return [merged(f"{name}.merger", x, norms_first=True), *tapped.values()]


def tower_parameters(tower: VisionTower) -> dict[str, Shape]:
    """List those of a tower that is given no images."""
    image_features(tower, scratch := Graph(), 1, 1)
    return {name: each.shape for name, each in scratch.tensors.items() if each.parameter}

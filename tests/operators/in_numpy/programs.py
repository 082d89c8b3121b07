"""What one device runs on its shards, and all the devices running it in step.

Most operators run their reference as it is. The others need to know where their shard lies, or
yield `(ufunc, values)` to all-reduce over the axes that split a reduced factor.
"""

import functools
import inspect
import math
from typing import NamedTuple

import numpy as np

from tests.operators.in_numpy import (
    array_programs,
    expert_references,
    mixer_references,
    references,
    serving_references,
)
from tests.shards import devices, owned, peers


class Place(NamedTuple):
    """All that a device knows besides its shards: which indices of each operand they are."""

    info: object
    inputs: list
    output: tuple

    def indices(self, operand, dimension):
        return self.inputs[operand][dimension].ravel()


def reshape(place, x):
    return x.reshape([indices.size for indices in place.output])


def embedding(place, table, ids):
    return (ids[..., None] == place.indices(0, 0)) @ table


def softmax(place, x):
    peak = yield np.maximum, x.max(place.info.axis, keepdims=True)
    total = yield np.add, np.exp(x - peak).sum(place.info.axis, keepdims=True)
    return x - peak - np.log(total) if place.info.type == "LogSoftmax" else np.exp(x - peak) / total


def linear(place, x, weight, bias=0):
    return x @ weight.T + bias * (0 in place.indices(0, -1))


def addmm(place, bias, a, b):
    return a @ b + bias * (0 in place.indices(1, -1))


def cross_entropy(place, logits, labels):
    peak = yield np.maximum, logits.max(-1, keepdims=True)
    shifted, is_label = logits - peak, labels[..., None] == place.indices(0, -1)
    total, chosen = yield np.add, np.stack([np.exp(shifted), shifted * is_label]).sum(-1)
    return (np.log(total) - chosen).sum() / math.prod(place.info.inputs[1])


def normalization(place, x, weight=1, bias=0):
    width = place.info.inputs[0][-1] // place.info.heads
    rows = x.reshape(*x.shape[:-1], -1, width if place.info.heads > 1 else x.shape[-1])
    powers = [rows**2, rows] if place.info.type == "LayerNorm" else [rows**2]
    square, *rest = (yield np.add, np.stack(powers).sum(-1, keepdims=True)) / width
    mean = rest[0] if rest else 0
    scaled = (rows - mean) / np.sqrt(square - mean**2 + place.info.epsilon)
    return (scaled * weight + bias).reshape(x.shape)


def _heads(place, x):
    """The local count of packed heads or None, their width, and the sequence's dimension."""
    shape = place.info.inputs[0]
    if not place.info.heads:
        return None, shape[3], 2
    width = shape[2] // place.info.heads
    return x.shape[2] // width, width, 1


def attention(place, query, key, value, *bias):
    info, (heads, _, along) = place.info, _heads(place, query)
    lengths = info.inputs[0][along], info.inputs[1][along]
    whole_mask = references.visible(*lengths, info.window, info.chunked)
    mask = whole_mask[place.indices(0, along)] if info.causal else True
    return references.attention(
        query, key, value, *bias, **info.attributes | {"heads": heads, "mask": mask}
    )


def rotary(place, x, *tables):
    heads, width, along = _heads(place, x)
    tables = tables or references.rotary_tables(place.indices(0, along), width)
    return references.rotary(x, *tables, heads=heads)


def partial_rotary(place, x, *tables):
    attributes = place.info.attributes | {"heads": _heads(place, x)[0]}
    tables = tables or references.rotary_tables(place.indices(0, 1), place.info.rotated)
    return references.partial_rotary(x, *tables, **attributes)


PROGRAMS = {
    **array_programs.PROGRAMS,
    **expert_references.PROGRAMS,
    **mixer_references.PROGRAMS,
    **serving_references.PROGRAMS,
    "Addmm": addmm,
    "Attention": attention,
    "CrossEntropy": cross_entropy,
    "Embedding": embedding,
    "EmbeddingLookup": embedding,
    "LayerNorm": normalization,
    "Linear": linear,
    "LogSoftmax": softmax,
    "PartialRotary": partial_rotary,
    "Reshape": reshape,
    "RMSNorm": normalization,
    "RotaryEmbedding": rotary,
    "Softmax": softmax,
}


def _on_one_device(place, shards):
    if place.info.type not in PROGRAMS:
        return references.unsplit(place.info, shards)
    result = PROGRAMS[place.info.type](place, *shards)
    return references.as_outputs((yield from result) if inspect.isgenerator(result) else result)


def operand_layouts(info, strategy):
    """The layouts of the inputs, and of the outputs, that the rule gives a strategy."""
    return (
        [info.rule.input_layouts(index, [strategy])[0] for index in range(len(info.inputs))],
        [info.rule.output_layouts(index, [strategy])[0] for index in range(len(info.outputs))],
    )


def run_split(info, strategy, mesh, shards):
    """Each device's outputs, and how many numbers a device put into each all-reduce."""
    inputs, outputs = operand_layouts(info, strategy)
    running = {}
    for device in devices(mesh):
        indices = [owned(*each, mesh, device) for each in zip(info.inputs, inputs, strict=True)]
        place = Place(info, indices, owned(info.outputs[0], outputs[0], mesh, device))
        running[device] = _on_one_device(place, [each[device] for each in shards])
    axes = info.rule.axes_on("reduced", strategy)
    replies, results, exchanged = dict.fromkeys(running), {}, []
    while True:
        offers = {}
        for device, program in running.items():
            try:
                combine, offers[device] = program.send(replies[device])
            except StopIteration as finished:
                results[device] = finished.value
        if results:
            return results, exchanged
        exchanged.append(max(np.size(offer) for offer in offers.values()))
        for device in running:
            replies[device] = functools.reduce(combine, map(offers.get, peers(device, axes, mesh)))

"""What runs in MindSpore's own process: exporting nets, compiling them, and reading the result."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.graph.api import _cell_graph_executor

import shardplan as sp

KINDS = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AlltoAll": "all_to_all",
}
CALL = re.compile(r"^ *%\d+\S* = (?:PrimFunc_)?(\w+)\((.*)\n(.*)", re.MULTILINE)
TENSOR = re.compile(r"<(?:Ref\[)?Tensor\[[A-Za-z]+(\d*)\]\]?, \(([\d, ]*)\)")


def start():
    """Join the simulated devices."""
    ms.set_device("GPU")
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.communication.init()
    return ms.communication.get_group_size()


def parallel(**settings):
    """Semi-automatic, unless the settings say otherwise."""
    ms.reset_auto_parallel_context()
    usual = {"parallel_mode": "semi_auto_parallel", "dataset_strategy": "full_batch"}
    ms.set_auto_parallel_context(device_num=ms.communication.get_group_size(), **usual | settings)


def graph_of(net, inputs):
    """As a user gets it."""
    ms.reset_auto_parallel_context()
    with tempfile.TemporaryDirectory() as folder:
        ms.export(net, *inputs, file_name=f"{folder}/net", file_format="MINDIR")
        return sp.load(f"{folder}/net.mindir")


def training_step(net):
    return nn.TrainOneStepCell(net, nn.SGD(net.trainable_params())).set_train()


def compiled(cell, inputs):
    """Each call in the final graph: its primitive, its attributes, and its tensors' types."""
    shutil.rmtree(os.environ["MS_DEV_SAVE_GRAPHS_PATH"], ignore_errors=True)
    _cell_graph_executor.compile(cell, *inputs, phase="train" if cell.training else "predict")
    return CALL.findall(_final_graph())


def _final_graph():
    return max(Path(os.environ["MS_DEV_SAVE_GRAPHS_PATH"]).rglob("*_validate_*.ir")).read_text()


def gradient_divisor():
    """What the last compiled graph divides its output's gradient by, since copies add theirs up."""
    division = r"value=([\d.]+)\)\)[^\n]*\n[^\n]*\n[^\n]*Grad__VirtualDiv"
    found = re.search(division, _final_graph())
    return float(found[1]) if found else 1


def _elements(shape):
    return int(np.prod([int(size) for size in re.findall(r"\d+", shape)]))


def forward_shards(calls, primitives):
    """The size of the first operand in each forward call of these primitives."""
    return sorted(
        [primitive, _elements(TENSOR.search(types)[2])]
        for primitive, attributes, types in calls
        if primitive in primitives and "forward_unique_id" not in attributes
    )


def collectives(calls):
    """Each one's direction, kind, ranks and whole buffer in bytes."""
    found = []
    for primitive, attributes, types in calls:
        if primitive in KINDS:
            ranks = re.search(r"group_rank_ids: \(([\d, ]+)\)", attributes)[1]
            sizes = [int(bits) // 8 * _elements(shape) for bits, shape in TENSOR.findall(types)]
            phase = "backward" if "forward_unique_id" in attributes else "forward"
            found.append([phase, KINDS[primitive], list(map(int, ranks.split(","))), max(sizes)])
    return sorted(found)


def listed(plan):
    """The plan's, in the same form. MindSpore gathers updated weights as the next step begins."""
    ranks, found = np.arange(np.prod(plan.mesh)).reshape(plan.mesh), []
    for each in plan.collectives:
        group = ranks[tuple(slice(None) if a in each["axes"] else 0 for a in range(ranks.ndim))]
        phase = "backward" if each["phase"] == "backward" else "forward"
        found += [[phase, each["kind"], group.ravel().tolist(), each["bytes"]]] * each["count"]
    return sorted(found)

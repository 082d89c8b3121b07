"""The collectives in XLA's program after partitioning, beside those that a plan lists."""

import json
import math
import re
import tempfile
from collections import Counter
from pathlib import Path

import jax
import numpy as np

import shardplan as sp
from tests.exporters.jax import models
from tests.exporters.jax.training import adam_step, initial_state, planned

KINDS = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "collective-permute": "permute",
}
INSTRUCTION = re.compile(rf"= (\(.*?\)|\S+) ({'|'.join(KINDS)})\((.*)")


def _bytes(types):
    return sum(
        math.prod(json.loads(shape)) * max(1, int(bits or 8) // 8)
        for bits, shape in re.findall(r"[a-z]+(\d*)(\[[\d,]*\])", types)
    )


def _groups(attributes):
    """Those that XLA adds itself may be spelled as a reshaped range, or with a mesh's axes."""
    listed = re.search(r"(?:replica_groups|source_target_pairs)=(\{\{.*?\}\})", attributes)
    return listed and json.loads(listed[1].replace("{", "[").replace("}", "]"))


def issued(lowered, mesh):
    """Counts by kind, mesh axes, and the bytes of a device's whole buffer."""
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"})
        (dump,) = Path(folder).glob("*after_spmd-partitioning*")
        text = dump.read_text()
    found = Counter()
    for types, name, attributes in INSTRUCTION.findall(text):
        axes, size = (), _bytes(types)
        if groups := _groups(attributes):
            places = np.array(np.unravel_index(groups, mesh))
            axes = tuple(np.flatnonzero(np.ptp(places, axis=2).any(axis=1)).tolist())
        size *= math.prod(mesh[axis] for axis in axes) if name == "reduce-scatter" else 1
        found[KINDS[name], axes, size] += 1
    return found


def listed(plan, tensors=None):
    found = Counter()
    for each in plan.collectives:
        if tensors is None or each["tensor"] in tensors:
            found[each["kind"], tuple(each["axes"]), each["bytes"]] += each["count"]
    return found


def in_a_training_step(model, sizes, how, **request):
    """What XLA issues and what the plan lists, for a step that includes the optimiser."""
    fn, params, *inputs = getattr(models, model)(**sizes)

    def loss(*arguments):
        return fn(*arguments)[0]

    plan = planned(sp.from_jax(loss, params, *inputs), how, jax.device_count(), **request)
    sharded, state = sp.to_jax(plan, loss), jax.eval_shape(initial_state, params)
    lies = sharded.shardings(params, *inputs, state=state)

    def step(params, state, *inputs):
        value, gradients = jax.value_and_grad(sharded)(params, *inputs)
        return *adam_step(params, state, gradients), value

    given, returned = (lies.params, lies.state, *lies.inputs), (lies.params, lies.state, None)
    jitted = jax.jit(step, in_shardings=given, out_shardings=returned)
    return issued(jitted.lower(params, state, *inputs), plan.mesh), listed(plan), plan

"""What a decoding step's plan means for a service: its latencies, and its largest batch."""

import math
import pickle
from collections import Counter
from dataclasses import replace
from hashlib import sha256

import numpy as np

from shardplan.errors import ShardplanError
from shardplan.graph.batch import first_input
from shardplan.graph.linears import linears
from shardplan.graph.rewrites.decoding import prefill
from shardplan.graph.writing import to_document
from shardplan.hardware.dtypes import element_bytes
from shardplan.request.constraints import Constraints
from shardplan.request.pins import Pins, pin_of
from shardplan.request.profiles import Profile
from shardplan.request.request import Serving
from shardplan.result.readout import Readout
from shardplan.result.record import ServingRecord
from shardplan.search.search import free_search
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.step.operator_work import work_seconds
from shardplan.step.step import Step
from shardplan.units import NS_PER_SECOND

# Engines take a long prompt in chunks, so a prompt's activations are not held to the limit.
_NO_LIMIT = 2**61
_GAP = 0.001
# A prompt takes the same time at any batch, so a run of plans solves it once.
_PREFILLS: dict[bytes, float] = {}
_MOST_PREFILLS = 10_000


def serving_record(solution: Solution, tables: Tables) -> ServingRecord | None:
    """None unless the request decodes."""
    step = tables.step
    if not ((asked := step.request.serving) and (first := first_input(step.graph))):
        return None
    readout = Readout(solution, tables.stages)
    batch, ways = first.shape[0], _batch_ways(readout, solution)
    replicas, ranks = _replicas_and_ranks(step, ways)
    engine = step.profile
    seconds = busy = solution.step_ns / NS_PER_SECOND + engine.sequence_seconds * batch / ranks
    first_token = shared = None
    layers = sum(block.name is not None for block in step.blocks)
    if asked.prompt_tokens:
        first_token = _prefill_seconds(solution, tables, readout, ranks, asked.prompt_tokens)
        if asked.output_tokens:
            # In that time each rank took a prompt, and a prompt on any rank holds up its replica.
            spared_seconds = _reading_seconds(solution, readout) if engine.mixes_prompts else 0.0
            prompt_seconds = max(0.0, first_token - spared_seconds) * replicas / ranks
            # While a request lasts, each place in its replica's batch takes one new prompt.
            sequences, added = batch / replicas, prompt_seconds / asked.output_tokens
            # Its own comes before its first token, with half a step of others on each side.
            step_tokens = engine.step_tokens_on(tables.cluster.device)
            together = min(sequences, 1 + step_tokens / asked.prompt_tokens)
            shared, busy = seconds + (sequences - together) * added, seconds + sequences * added
            host = engine, layers, seconds, asked.output_tokens
            shared = max(shared, at_the_hosts_pace(sequences - 1, *host))
            busy = max(busy, at_the_hosts_pace(sequences, *host))
        first_token = max(first_token, layers * engine.prompt_layer_seconds)
    unit = math.lcm(*ways.values()) * solution.schedule.micro_batches
    stages, micro_batches, *_ = solution.schedule
    is_one_for_each_stage = stages > 1 and micro_batches <= stages
    if isinstance(step.request.constraints.micro_batch, int) and not is_one_for_each_stage:
        unit = math.lcm(unit, batch // micro_batches)  # --micro-batch must divide it too
    return ServingRecord(
        context=asked.context,
        token_seconds=seconds,
        first_token_seconds=first_token,
        shared_token_seconds=shared,
        tokens_per_second_per_device=batch / busy / tables.cluster.devices,
        largest_batch=_largest_batch(readout, step.request.memory_limit_bytes, batch, unit),
    )


def at_the_hosts_pace(
    prompts: float, profile: Profile, layers: int, token_seconds: float, output_tokens: int
) -> float:
    """The time per token, if so many short prompts arrive one by one while a request lasts.

    A step with a prompt isn't replayed as a graph, so it waits for the host to launch each layer.
    """
    waiting_seconds = max(0.0, layers * profile.prompt_layer_seconds - token_seconds)
    return token_seconds + min(1.0, prompts / output_tokens) * waiting_seconds


def _batch_ways(readout: Readout, solution: Solution) -> dict[str, int]:
    """How many ways each operator splits the batch."""
    return {
        name: solution.mesh.devices_along(
            a for a, role in enumerate(own["roles"]) if role == "batch"
        )
        for name, own in readout.operators().items()
    }


def _replicas_and_ranks(step: Step, batch_ways: dict[str, int]) -> tuple[int, int]:
    """How many groups of devices step independently, and how many attend on their own.

    A replica runs every linear layer on its own sequences. A data-parallel attention rank has its
    own attention weights and cache, but may share experts or MLPs with other ranks, and then steps
    with them. That is the usual layout for latent attention, whose cache can't be split by heads.
    """
    linear_ways = [batch_ways[each.node.name] for each in linears(step.graph)] or [1]
    attention = next(node for node in step.graph.nodes if node.info.caches)
    ranks = math.gcd(linear_ways[0], batch_ways[attention.name])
    return math.gcd(ranks, *linear_ways), ranks


def _largest_batch(readout: Readout, limit: int, batch: int, unit: int) -> int:
    """A multiple of `unit`. All but the weights and their copies grow with the batch."""
    most = []
    for stage in readout.stages:
        fixed = stage.parameter_profile()
        growing = np.maximum(1, sum(stage.memory_profile().values()) - fixed)
        most.append(max(0, int(((limit - fixed) * batch // growing).min())))
    return min(most) // unit * unit


def _reading_seconds(solution: Solution, readout: Readout) -> float:
    """A step's launches and its reading of the weights, which a prompt that joins it is spared."""
    step, options = solution.pricing.step, solution.pricing.options
    device = replace(options.collective_costs.cluster.device, flops_per_second=math.inf)
    uses = Counter((kind, at) for stage in readout.stages for *_, kind, at in stage.operators())
    total = 0.0
    for (kind, at), count in uses.items():
        operator, own = step.kinds.operators[kind], options.operators[kind].shards
        if not operator.info.caches:
            seconds = work_seconds(operator, own.shard, device, step.profile) * own.turns
            total += count * float(seconds[at])
    return total


def _prefill_seconds(
    solution: Solution, tables: Tables, readout: Readout, prompts: int, length: int
) -> float:
    """For one prompt on each rank, with the weights where they lie; if it can, as they lie."""
    step, mesh = tables.step, solution.mesh
    assert step.graph._source
    pins = {
        name: tuple(pin_of(stage.source(name), len(tensor.shape), mesh.names))
        for stage in readout.stages
        for name in stage.tensors
        if (tensor := step.graph.tensors[name]).parameter
    }
    request = replace(
        step.request, mesh=mesh, pins={}, constraints=Constraints(), memory_limit_bytes=_NO_LIMIT
    )
    request = replace(request, gap=_GAP, serving=Serving(length))
    graph = prefill(step.graph._source, prompts, length)
    facts = to_document(graph), request, pins, tables.cluster, step.profile, solution.schedule
    if (key := sha256(pickle.dumps(facts)).digest()) in _PREFILLS:
        return _PREFILLS[key]
    one_stage = replace(tables.cluster, devices=mesh.devices)  # it passes through each in turn
    own = Tables(Step.of(graph, request, Pins(tensors=pins)), one_stage)
    for zero in (0, None):
        if best := free_search(own.under(replace(own.step.request, zero=zero))).run().best:
            if len(_PREFILLS) >= _MOST_PREFILLS:
                _PREFILLS.clear()
            seconds = (best.step_ns + _crossing_ns(solution, own.step)) / NS_PER_SECOND
            return _PREFILLS.setdefault(key, seconds)
    raise ShardplanError(
        f"a prompt of {length:,} tokens can't run on mesh {mesh} with the weights where this plan"
        " stores them; give --context in place of --prompt-tokens and --output-tokens"
    )


def _crossing_ns(solution: Solution, step: Step) -> float:
    """Between stages, each device sends an even share of the activation."""
    cuts = solution.schedule.stages * solution.schedule.virtual_stages - 1
    if not (cuts and (entry := step.blocks[-1].entry)):
        return 0.0
    tensor = step.graph.tensors[entry]
    size = math.prod(tensor.shape) * element_bytes(tensor.dtype) / solution.mesh.devices
    return cuts * float(solution.pricing.options.collective_costs.between_stages("permute", size))

"""Run a plan's step one event at a time, on a stream for kernels and one for collectives.

It takes the time of each kernel and of each collective from the plan, and nothing of how they
overlap. Parameters travel in buckets, filled in running order. A bucket's gather is queued when the
layer before its own starts, or at once if the whole weights stay. Its reduction is queued when its
last gradient is ready. An activation's collective goes ahead of any bucket, and kernels wait for
it. While both streams are busy, kernels lose a tenth of their pace.
"""

import bisect
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

from shardplan.result.readout import Readout
from shardplan.result.restore import restored

SLOWING = 0.1
LEAST_BUCKET_BYTES, MOST_BUCKET_BYTES = 25 * 2**20, 2e8


@dataclass
class Operator:
    """Nanoseconds by pass: of its kernels, and of its activations' collectives."""

    block: int
    kernels: dict
    blocking: dict = field(default_factory=lambda: defaultdict(float))


@dataclass
class Bucket:
    """`ns` is by kind: `update`, `forward`, `again`, `reduce`, and `reduce_last` once a step."""

    readers: list = field(default_factory=list)
    size: float = 0
    ns: dict = field(default_factory=lambda: defaultdict(float))


class Streams:
    def __init__(self):
        self.now, self._queue = 0.0, deque()

    def send(self, ns, rank=math.inf):
        """Queue a collective, behind those of no higher rank. It gives what is left of it."""
        bisect.insort(self._queue, left := [ns, rank], key=lambda each: each[1])
        return left

    def compute(self, ns):
        while self._queue and ns > 1e-6:
            elapsed = min(self._queue[0][0], ns / (1 - SLOWING))
            ns -= elapsed * (1 - SLOWING)
            self._advance(elapsed)
        self.now += ns

    def wait(self, left=None):
        """For one collective, or for all."""
        while self._queue and (left is None or left[0] > 0):
            self._advance(self._queue[0][0])

    def _advance(self, ns):
        self.now += ns
        self._queue[0][0] -= ns
        if self._queue[0][0] <= 0:
            self._queue.popleft()


def read(plan):
    """The operators of one micro-batch, and the buckets."""
    solution, stages = restored(plan)
    (stage,), pricing = Readout(solution, stages).stages, solution.pricing
    graph, count = pricing.step.graph, plan.micro_batches
    operators, place = [], {}
    for block, name, kind, choice in stage.operators():
        prices = pricing.operators[kind]
        forward, both = prices.forward_ns[choice], prices.compute_ns[choice]
        again = forward * stage.is_in(pricing.step.kinds.operators[kind].reruns, block)
        place[name] = len(operators)
        operators.append(Operator(block, {"forward": forward, "backward": both - forward + again}))
    readers = defaultdict(list)
    for node in graph.nodes:
        place |= dict.fromkeys(node.results, place[node.name])
        for name in node.inputs:
            readers[name].append(place[node.name])
    bucket_of = fill_buckets(graph, readers, operators[-1].block + 1)
    for each in plan.collectives:
        ns, (repeated, once) = each["seconds"] * 1e9, divmod(each["count"], count)
        if (bucket := bucket_of.get(each["tensor"])) is None:
            operators[place.get(each["tensor"], 0)].blocking[each["phase"]] += ns * repeated
        elif each["phase"] != "backward":
            bucket.ns[each["phase"]] += ns * (repeated + once)
        else:
            bucket.ns["again" if each["kind"] == "all_gather" else "reduce"] += ns * repeated
            bucket.ns["reduce_last"] += ns * once
    return operators, list({id(each): each for each in bucket_of.values()}.values())


def fill_buckets(graph, readers, blocks):
    sizes = {
        n: 2 * math.prod(graph.tensors[n].shape) for n in readers if graph.tensors[n].parameter
    }
    full = min(max(sum(sizes.values()) / blocks, LEAST_BUCKET_BYTES), MOST_BUCKET_BYTES)
    bucket, bucket_of = Bucket(), {}
    for name, size in sizes.items():
        if bucket.size and bucket.size + size > full:
            bucket = Bucket()
        bucket.size += size
        bucket.readers += readers[name]
        bucket_of[name] = bucket
    return bucket_of


def run_pass(streams, operators, buckets, direction, gathers, is_last=False):
    order = range(len(operators))[:: 1 if direction == "forward" else -1]
    first, last = (min, max) if direction == "forward" else (max, min)
    waiting = deque(sorted(buckets, key=lambda each: order.index(first(each.readers))))
    for at in order:
        block = operators[at].block
        while waiting and abs(operators[first(waiting[0].readers)].block - block) <= 1:
            bucket = waiting.popleft()
            if ns := bucket.ns["forward" if direction == "forward" else "again"]:
                reader = first(bucket.readers)
                rank = reader if direction == "forward" else math.inf
                gathers[reader].append(streams.send(ns, rank))
        for gather in gathers.pop(at, ()):
            streams.wait(gather)
        streams.compute(operators[at].kernels[direction])
        streams.now += operators[at].blocking[direction]  # neither stream gets on with its own
        for bucket in buckets if direction == "backward" else ():
            if last(bucket.readers) == at:
                streams.send(bucket.ns["reduce"] + bucket.ns["reduce_last"] * is_last)


def simulated_seconds(plan):
    operators, buckets = read(plan)
    streams, gathers = Streams(), defaultdict(list)
    for bucket in buckets:
        if bucket.ns["update"]:
            reader = min(bucket.readers)
            gathers[reader].append(streams.send(bucket.ns["update"], reader))
    for number in range(plan.micro_batches):
        run_pass(streams, operators, buckets, "forward", gathers)
        run_pass(streams, operators, buckets, "backward", gathers, number == plan.micro_batches - 1)
        streams.wait()  # as FSDP does, at the end of each backward pass
    kernels = sum(each["seconds"] for each in plan.operators.values()) * plan.micro_batches
    # What no operator has: adding gradients up, and the optimiser.
    others = plan.seconds_by_kind["compute"] - kernels + plan.seconds_by_kind["optimizer"]
    return streams.now / 1e9 + others

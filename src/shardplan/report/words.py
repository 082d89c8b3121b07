"""What a plan does, in sentences."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from shardplan.graph.slots import INNER_ROLES
from shardplan.layout.layout import Layout
from shardplan.operators.families.grouped_matmul import IMBALANCE
from shardplan.render.text import counted, listed
from shardplan.request.recipe import SCHEDULE_TITLES, usual_schedule
from shardplan.result.record import OperatorRecord, PlanRecord
from shardplan.units import show_seconds

_ROLE_WORDS: dict[str | None, str] = {
    "batch": "the batch (data parallel)",
    "sequence": "the sequence",
    "hidden": "the hidden size",
    "expert": "the experts (expert parallel)",
    "rank": "the adapters' rank",
    "m": "rows",
    "k": "the contraction",
    "n": "columns",
    None: "nothing (repeated work)",
    **dict.fromkeys(INNER_ROLES, "heads, features or vocabulary (tensor parallel)"),
}
_METHOD_WORDS = {
    "all-to-all": "trades it for heads in an all-to-all",
    "gathered": "gathers keys and values",
    "ring": "passes keys and values round a ring",
}
_EXPERTS = ("GroupedMatMul", "Experts")
# A role with less of the time than this goes unmentioned.
_WORTH_SAYING = 0.02


def in_words(plan: PlanRecord) -> list[str]:
    """A sentence for each axis, one for the parameters and one for the traffic."""
    if math.prod(plan.mesh) * plan.stages == 1:
        alone = "One device runs everything, so nothing is split or sent."
        return [alone, *_schedule(plan), *_recomputation(plan), *_offloading(plan)]
    axes: dict[str, list[int]] = {}
    for axis in (axis for axis, size in enumerate(plan.mesh) if size > 1):
        axes.setdefault(_what_it_splits(plan.operators.values(), axis), []).append(axis)
    sentences = [
        f"{listed(f'{plan.mesh_axes[axis]}={plan.mesh[axis]}' for axis in alike)}"
        f" {'splits' if len(alike) == 1 else 'split'} {what}."
        for what, alike in axes.items()
    ]
    sentences += [*_attention(plan), *_experts(plan), *_schedule(plan), *_recomputation(plan)]
    sentences += [*_storage(plan), *_offloading(plan)]
    return [*sentences, *_caches(plan), *_sparse_tables(plan), _traffic(plan)]


def _attention(plan: PlanRecord) -> Iterator[str]:
    methods = (m for each in plan.operators.values() for m in each.get("context_parallel", ()))
    if used := [_METHOD_WORDS[method] for method in dict.fromkeys(methods)]:
        yield f"Where the sequence is split, attention {listed(used)}."


def _experts(plan: PlanRecord) -> Iterator[str]:
    nodes = plan._context.graph["nodes"]
    split = (n for n in nodes if "expert" in plan.operators[n["name"]]["roles"])
    if loads := [n.get("imbalance", IMBALANCE) for n in split if n["op"] in _EXPERTS]:
        yield f"The fullest shard of experts is assumed to get {max(loads):g} times the mean load."


def _schedule(plan: PlanRecord) -> Iterator[str]:
    batches = counted(plan.micro_batches, "micro-batch", "micro-batches")
    trains = plan._context.request.optimizer is not None
    if plan.stages == 1:
        if plan.micro_batches > 1:
            yield f"{'Gradients accumulate over' if trains else 'The batch runs as'} {batches}."
        return
    runs = itertools.groupby(len(stage["layers"]) for stage in plan.pipeline)
    counts = [(layers, len(list(run))) for layers, run in runs]
    words = [f"{n} x {layers}" if n > 1 and counts[1:] else str(layers) for layers, n in counts]
    chunks = plan.virtual_stages
    name = plan.schedule or usual_schedule(chunks)
    how = SCHEDULE_TITLES[name] if trains or chunks > 1 else "forward only"
    if chunks > 1:
        how += f", with {chunks} virtual stages each"
    sizes = "1 layer" if words == ["1"] else f"{listed(words)} layers"
    yield f"{plan.stages} pipeline stages of {sizes} run {batches} ({how})."


def _recomputation(plan: PlanRecord) -> Iterator[str]:
    counts = Counter[str](plan.recomputed.values())
    parts = [
        f"{what} {counted(counts[mode], 'layer')}"
        for mode, what in (("full", "all of"), ("selective", "the cheap operators of"))
        if counts[mode]
    ]
    if parts:
        yield f"The backward pass recomputes {listed(parts)}."
    if plan.loss_chunks > 1:
        yield f"The output head and the loss run in {plan.loss_chunks} chunks."


def _offloading(plan: PlanRecord) -> Iterator[str]:
    offload, storages = plan._context.request.offload, plan._context.storages
    which = "the" if all(own.weights_on_host for own in storages) else "the frozen"
    parts = {
        f"{which} weights": offload.parameters,
        "the gradients and the optimiser, which runs on the CPUs": offload.optimizer,
        "the recomputed layers' inputs": offload.activations and "full" in plan.recomputed.values(),
    }
    if held := [words for words, is_offloaded in parts.items() if is_offloaded]:
        yield f"Main memory holds {'; '.join(held)}."


def _what_it_splits(operators: Iterable[OperatorRecord], axis: int) -> str:
    """What a mesh axis splits, with each role's share of the operators' time."""
    seconds: dict[str, float] = defaultdict(float)
    for operator in operators:
        role = operator["roles"][axis]
        seconds[_ROLE_WORDS.get(role, str(role))] += operator["seconds"]
    total = sum(seconds.values()) or 1
    ranked = sorted(seconds, key=lambda words: -seconds[words])
    shown = [words for words in ranked if seconds[words] >= _WORTH_SAYING * total]
    if len(shown) <= 1:
        return ranked[0]
    first, *others = (f"{words} in {seconds[words] / total:.0%}" for words in shown)
    return listed([f"{first} of the work", *others])


def _storage(plan: PlanRecord) -> Iterator[str]:
    copies = dict(item for stage in plan._context.stages for item in stage["tensors"].items())
    tensors = plan._context.graph["tensors"]
    parameters = {name: tuple(t["shape"]) for name, t in tensors.items() if t.get("parameter")}
    kinds = {"source": "weights", "gradient": "gradients", "state": "optimiser state"}
    shares = []
    for copy, kind in kinds.items():
        alike = Counter((parameters[n], copies[n][copy]) for n in parameters if copy in copies[n])
        if alike and (copy != "state" or plan.memory_bytes_by_kind["optimizer"]):
            whole = held = 0
            for (shape, layout), count in alike.items():
                whole += count * math.prod(shape)
                held += count * Layout.parse(layout).shard_elements(shape, plan.mesh)
            shares.append(f"{_share(held, whole)} the {kind}")
    if shares:
        yield f"Each device stores {listed(shares)}{' of its stage' if plan.stages > 1 else ''}."


def _caches(plan: PlanRecord) -> Iterator[str]:
    forms: Counter[str] = Counter()
    for operator in plan.operators.values():
        if operator["type"] in ("CachedAttention", "LatentAttention"):
            counts = operator["splits"][4]
            words = ("batch", "KV heads", "sequence") if counts[3:] else ("batch", "sequence")
            ways = [f"{n} ways by {word}" for n, word in zip(counts, words, strict=False) if n > 1]
            copies = math.prod(plan.mesh) // math.prod(counts)
            parts = [f"split {listed(ways)}"] if ways else []
            parts += [f"held {copies} times over"] if copies > 1 else []
            forms[", and ".join(parts)] += 1
    if any(forms):
        by_layers = [f"{how} in {counted(count, 'layer')}" for how, count in forms.items()]
        yield f"The KV cache is {'; '.join(by_layers if len(forms) > 1 else forms)}."


def _sparse_tables(plan: PlanRecord) -> Iterator[str]:
    tables = {node["inputs"][0]: 0 for node in plan._context.graph["nodes"] if node.get("sparse")}
    alike: dict[str, list[str]] = defaultdict(list)
    for name in tables:
        counts = (math.prod(plan.mesh[a] for a in axes) for axes in plan.tensors[name]["axes"])
        pairs = zip(counts, ("rows", "columns"), strict=True)
        ways = [f"{count:,} ways by {what}" for count, what in pairs if count > 1]
        alike[f"split {listed(ways)}" if ways else "repeated"].append(name)
    for how, names in alike.items():
        one, many = f"The sparse table {names[0]!r} is", f"{len(names):,} sparse tables are"
        yield f"{many if len(names) > 1 else one} {how}; only the rows looked up travel."


def _share(part: int, whole: int) -> str:
    """`all`, `1/8 of` or `94% of`."""
    ways = round(whole / part)
    if part < 0.995 * whole and ways < 20 and not math.isclose(part * ways, whole, rel_tol=0.005):
        return f"{part / whole:.0%} of"
    return "all" if ways == 1 else f"1/{ways:,} of"


def _traffic(plan: PlanRecord) -> str:
    runs: Counter[str] = Counter()
    seconds: dict[str, float] = defaultdict(float)
    for record in plan.collectives:
        runs[record["kind"]] += record["count"]
        seconds[record["kind"]] += record["count"] * record["seconds"]
    parts = [
        f"{counted(runs[kind], kind.replace('_', '-'))} ({show_seconds(seconds[kind])})"
        for kind in sorted(runs, key=lambda kind: -seconds[kind])
    ]
    where = ", over all stages" if plan.stages > 1 else ""
    sources = plan._context.graph["tensors"]
    if plan._context.request.profile.bucket_bytes and any(
        sources.get(each["tensor"], {}).get("parameter") for each in plan.collectives
    ):
        where += ", counted by tensor and timed in buckets"
    return f"A step runs {listed(parts)}{where}." if parts else "Nothing is sent."

"""What serving engines share: their rules, and how a recipe's devices make servers."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from shardplan.counts import largest
from shardplan.engines.launch.load import Load
from shardplan.engines.literals import bash_array, when
from shardplan.engines.support import recipe_engines
from shardplan.hardware.makers import devices_per_host, family_of, lacks_fp8
from shardplan.request.measured import SERVING_RUNS
from shardplan.request.recipe import Method
from shardplan.request.recipe_engine import Fit, RecipeEngine, Run, StageMemory, broken
from shardplan.request.request import Serving
from shardplan.request.workload import Workload
from shardplan.units import GIB

_TYPES = ("bfloat16", "float16", "float32")
# Assumed: what the CUDA context and the communicators take before an engine loads anything.
# vLLM's logs show about 0.5 GiB on a lone device, and more beside others.
CONTEXT_BYTES = GIB


@dataclass(frozen=True)
class Replica:
    """The devices that hold one copy of the model, and step together."""

    tensor_ways: int  # those of one attention; an engine counts `cp` among them
    batch_ways: int
    stages: int
    expert_ways: int
    expert_slices: int

    @classmethod
    def of(cls, run: Run) -> "Replica":
        """A recipe has one for each set of experts."""
        recipe = run.recipe
        tensor_ways = recipe.tp * recipe.cp
        stage = tensor_ways * recipe.attention_ranks
        expert_ways = {None: recipe.ep, "whole": stage, "sliced": 1}[run.experts]
        return cls(
            tensor_ways, recipe.attention_ranks, recipe.pp, expert_ways, stage // expert_ways
        )

    @property
    def devices(self) -> int:
        """Over all its stages."""
        return self.tensor_ways * self.batch_ways * self.stages


class ServingEngine(RecipeEngine):
    """A server is one launch of it, and holds one or more replicas."""

    serves, measured = True, SERVING_RUNS
    expert_layouts = (None, "whole", "sliced")

    command: str  # up to the arguments that are written here
    joining: str  # the arguments that each node of a server needs besides
    layers_variable: str
    length_variable: str  # it allows a context past the model's own
    online_fp8: str  # the method that quantises weights as they load
    pads_experts: tuple[str, ...]  # the types in which it pads their slices to whole groups
    # By `model_type`, those that it neither has nor can run through its transformers backend.
    missing_models: list[str]

    def has_model(self, model_type: str) -> bool:
        return model_type not in self.missing_models

    def refusals(self, workload: Workload) -> list[str]:
        request, compute = workload.request, workload.compute
        if request.optimizer:
            return [
                "serves a model, and this plan trains one; plan again with --decode, or export to"
                f" {recipe_engines(serving=False)}"
            ]
        if not request.serving:
            return ["decodes from a KV cache; plan again with --decode in place of --inference"]
        wide = {each.weights for each in workload.storages if not each.groups}
        return broken(
            {
                f"computes in its weights' type, one of {', '.join(_TYPES)}; plan again with"
                " --precision bf16-mixed, and no other flag for types": (
                    compute not in _TYPES or wide - {compute}
                ),
                "multiplies in FP8 only with quantised weights; plan again with --weights fp8": (
                    request.fp8_matmuls and not request.quantization
                ),
                f"keeps its cache in fp8 or in the model's {compute}; change --kv-cache to one": (
                    request.serving.cache not in (None, "fp8", compute)
                ),
            }
        )

    def unsupported(self, workload: Workload) -> list[str]:
        """An NVIDIA GPU with no FP8 matmuls can still store FP8, which its kernels widen."""
        device, request = workload.cluster.device, workload.request
        has_fp8_weights = any(each.weights == "fp8" for each in workload.storages)
        stores_fp8 = has_fp8_weights or _asked(workload).cache == "fp8"
        return super().unsupported(workload) + broken(
            {
                f"can't multiply in FP8 on {device.name!r}; plan again without --compute fp8": (
                    lacks_fp8(device) and request.fp8_matmuls
                ),
                f"has no FP8 on {device.name!r}; plan again with --precision bf16-mixed, and"
                " without --weights or --kv-cache": (
                    lacks_fp8(device) and family_of(device) and stores_fp8
                ),
            }
        )

    def fit(self, run: Run) -> Fit:
        return self._fit(run, Load.of(run))

    def largest_batch(self, run: Run) -> int:
        """The most sequences that it holds under this recipe, in as many micro-batches."""
        load, count = Load.of(run), run.micro_batches
        most = largest(lambda size: self._holds(run, load._replace(sequences=size * count)))
        return most * count * run.recipe.dp

    def remedies(self, run: Run) -> list[str]:
        load, request = Load.of(run), run.workload.request
        batch, context = self.largest_batch(run), 0
        if isinstance(size := request.constraints.micro_batch, int):
            batch -= batch % (size * run.recipe.dp)
        if not _asked(run.workload).prompt_tokens:
            sequences, too_long = load.sequences, load.context
            context = largest(lambda n: n < too_long and self._holds(run, Load(sequences, n, n)))
        return broken({f"--batch {batch}": batch, f"--context {context}": context})

    def faults(self, run: Run) -> list[str]:
        recipe, workload, replica = run.recipe, run.workload, Replica.of(run)
        dense, most = workload.most_slices.get(None, 0), workload.most_slices.items()
        routed = math.gcd(*(n for dtype, n in most if dtype and dtype not in self.pads_experts))
        per_node, size = workload.cluster.per_node, replica.devices
        return super().faults(run) + broken(
            {
                "never gathers weights, as --zero 3 does": run.zero == 3,
                "has no virtual stages": recipe.virtual_stages > 1,
                "needs a layer in every stage": 0 in run.layer_counts,
                f"can't split an MLP {self.mlp_slices(replica)} ways without cutting a"
                " quantisation group": dense % self.mlp_slices(replica),
                f"can't slice an expert {replica.expert_slices} ways without cutting a"
                " quantisation group": routed % replica.expert_slices,
                f"can't lay replicas of {size} devices evenly on nodes of {per_node}, unless"
                " --per-node leaves some of each unused": (
                    workload.cluster.devices > per_node and size % per_node and per_node % size
                ),
            }
        )

    def cautions(self, run: Run) -> list[str]:
        reason = (
            f"keeps one batch in flight for each stage, not the {run.micro_batches} micro-batches"
            " that were priced"
        )
        return broken({reason: run.micro_batches > run.recipe.pp})

    def remarks(self, run: Run) -> list[str]:
        workload, (servers, _, nodes) = run.workload, self._servers(run)
        length, own = Load.of(run).longest, workload.config.get("max_position_embeddings")
        batch = self.largest_batch(run)
        return self._checkpoint(workload) + broken(
            {
                f"The largest batch that it holds under this recipe is {batch:,}.": batch,
                f"Start {servers} such servers, each on {workload.cluster.devices // servers} of"
                " the devices, and share the requests among them.": servers > 1,
                f"A server spans {nodes} nodes. On each, add {self.joining}.": nodes > 1,
                f"{length} tokens are more than the model's own {own}, so the engine may ask for"
                f" {self.length_variable}=1.": isinstance(own, int) and length > own,
            }
        )

    def settings(self, run: Run, method: Method | None) -> str:
        workload, (_, replicas, nodes) = run.workload, self._servers(run)
        arguments = [
            *self.arguments(run, replicas),
            *when(nodes > 1, f"--nnodes {nodes}"),
            f"--dtype {workload.compute}",
            *when(quantises_as_it_loads(workload), f"--quantization {self.online_fp8}"),
            *when(_asked(workload).cache == "fp8", "--kv-cache-dtype fp8_e4m3"),
        ]
        exports = "".join(f"export {each}\n" for each in self.variables(run))
        return (
            f'# Source this file in bash, and run: {self.command} "${{SHARDPLAN_ARGS[@]}}"\n'
            f"{exports}{bash_array(arguments)}"
        )

    def variables(self, run: Run) -> list[str]:
        """Assignments in its environment."""
        counts = ",".join(map(str, run.layer_counts))
        return when(run.recipe.pp > 1, f"{self.layers_variable}={counts}")

    def mlp_slices(self, replica: Replica) -> int:
        """How many ways it splits a dense MLP."""
        return replica.tensor_ways

    @abstractmethod
    def holds_replicas(self, run: Run) -> bool:
        """Whether one server can hold several that are independent."""

    @abstractmethod
    def arguments(self, run: Run, replicas: int) -> list[str]:
        """Those of parallelism, sizes and memory, for a server of this many replicas."""

    @abstractmethod
    def stage_fit(self, run: Run, stage: StageMemory, load: Load) -> Fit:
        """On one stage's device, under the `arguments` that this load would get."""

    def _fit(self, run: Run, load: Load) -> Fit:
        fits = (self.stage_fit(run, stage, load) for stage in run.stages)
        return min(fits, key=lambda fit: fit.spare_bytes)

    def _holds(self, run: Run, load: Load) -> bool:
        return self._fit(run, load).spare_bytes >= 0

    def _servers(self, run: Run) -> tuple[int, int, int]:
        """How many there are, and each one's replicas and hosts. Only a replica spans hosts."""
        size, cluster = Replica.of(run).devices, run.workload.cluster
        total = cluster.devices // size
        per_host = devices_per_host(cluster.device, cluster.per_node)
        own = math.gcd(total, max(1, per_host // size)) if self.holds_replicas(run) else 1
        return total // own, own, -(-size // per_host)

    def _checkpoint(self, workload: Workload) -> list[str]:
        """An engine takes the format that a checkpoint's config states."""
        asked = workload.request.quantization
        if quantises_as_it_loads(workload):
            return ["--quantization is for a checkpoint with wide weights; drop it for one in FP8."]
        if asked.method if asked else not _is_stored_quantized(workload):
            return []
        stored = asked.dtype if asked else workload.compute
        return [f"Serve a checkpoint whose weights are stored in {stored}; no option sets that."]


def memory_share(workload: Workload, size_bytes: float) -> float:
    """Of a device's memory, rounded down, as a fraction that an engine accepts."""
    thousandths = math.floor(round(1000 * size_bytes / workload.cluster.device.memory_bytes, 3))
    return max(1, thousandths) / 1000


def _asked(workload: Workload) -> Serving:
    assert workload.request.serving
    return workload.request.serving


def _is_stored_quantized(workload: Workload) -> bool:
    return bool((workload.graph._config or {}).get("quantization_config"))


def quantises_as_it_loads(workload: Workload) -> bool:
    """Whether FP8 weights were asked of a checkpoint that has wide ones."""
    asked = workload.request.quantization
    return bool(asked and asked.dtype == "fp8" and not _is_stored_quantized(workload))

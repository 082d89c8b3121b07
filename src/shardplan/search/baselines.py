"""The baselines: the best recipes that an expert could reach by tuning the flags.

Each is the same search as the plan's, over the same tables, under a recipe's mask.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shardplan.cost.masks import Mask
from shardplan.graph.recomputation import MODES
from shardplan.request.recipe import SPLIT_BACKWARD, ExpertLayout, Recipe
from shardplan.request.request import Request
from shardplan.search.candidate_bounds import ProvenBounds
from shardplan.search.candidates import Candidate, Space
from shardplan.search.scope import Effort, Scope
from shardplan.search.search import CandidateSearch, SearchResult
from shardplan.search.solution import Solution
from shardplan.search.tables import Tables
from shardplan.step.pipeline.schedule import Schedule

# Recipes are quick to solve, so they are tuned to this share of the request's gap.
_SHARE_OF_GAP = 0.25


@dataclass(frozen=True)
class Baseline:
    """A family of recipes, whose micro-batch and recomputation are tuned. None is tuned too."""

    zero: int | None = 0
    tensor_parallel: bool | None = False
    sequence_parallel: bool | None = False
    experts: ExpertLayout = None  # never tuned

    def suits(self, request: Request) -> bool:
        """Whether it allows the ZeRO stage that a request asks for."""
        return self.zero is None or request.zero in (None, self.zero)


BEST_RECIPE = "best recipe"
BASELINES = {
    "data parallel": Baseline(),
    "ZeRO-1": Baseline(zero=1),
    "ZeRO-2": Baseline(zero=2),
    "ZeRO-3": Baseline(zero=3),
    "tensor parallel": Baseline(tensor_parallel=True),
    "tensor + sequence parallel": Baseline(tensor_parallel=True, sequence_parallel=True),
    "FSDP + tensor parallel": Baseline(zero=3, tensor_parallel=True, sequence_parallel=True),
    BEST_RECIPE: Baseline(None, None, None),
}


# A decoding step has no state to shard, and no sequence to split between blocks.
_DECODING = {name: BASELINES[name] for name in ("data parallel", "tensor parallel")}
_DECODING[BEST_RECIPE] = Baseline(0, None, False)
# What a named family has only where a flag fixes it.
_ADDED = {"cp": "context parallel", "ep": "expert parallel", "pp": "pipeline"}


def baselines_of(tables: Tables) -> dict[str, Baseline]:
    """Those that suit its request. A name also says what the request's flags add to the family."""
    families = _DECODING if tables.step.decodes else BASELINES
    fixed = tables.step.request.constraints.fixed
    added = "".join(f" + {words}" for flag, words in _ADDED.items() if fixed.get(flag, 1) > 1)
    return {name if name == BEST_RECIPE else name + added: families[name] for name in families}


def recipe_of(space: Space, candidate: Candidate, mask: Mask, schedule: Schedule) -> Recipe:
    """The flags that a candidate under a complete mask stands for."""
    assert mask.splitting
    degrees, is_sequence_parallel = candidate.degrees(), mask.splitting.sequence_parallel
    return Recipe(
        **degrees,
        pp=schedule.stages,
        virtual_stages=schedule.virtual_stages,
        micro_batch=space.micro_batch(candidate) if schedule[:2] != (1, 1) else None,
        zero=mask.zero or 0,
        recompute=mask.recompute or "none",
        sequence_parallel=degrees["tp"] == 1 or space.sizes.decodes or bool(is_sequence_parallel),
        schedule=schedule.name if schedule.name in SPLIT_BACKWARD else None,
        expert_tp=1 if candidate.has_whole_experts and degrees["dp"] % degrees["ep"] == 0 else None,
    )


def recipe_of_solution(space: Space, solution: Solution) -> Recipe:
    """The flags of a plan that was found under a recipe's mask."""
    return recipe_of(space, solution.candidate, solution.mask, solution.schedule)


class Tuner:
    """Searches the flags that a request leaves open, within one family of recipes at a time.

    It starts from what `proven` has for a family, and leaves what it proves there.
    """

    def __init__(
        self,
        tables: Tables,
        deadline: float = math.inf,
        proven: dict[Hashable, ProvenBounds] | None = None,
    ) -> None:
        self._proven = {} if proven is None else proven
        self._tables, self._request = tables, tables.step.request
        limit, gap = self._request.memory_limit_bytes, self._request.gap
        self._effort = Effort(limit, gap * _SHARE_OF_GAP, deadline)

    def baselines(self, earlier: Mapping[str, Solution]) -> Iterator[tuple[str, Solution]]:
        """Each family's best, as soon as it is known. Under a time limit, some may go untried."""
        known: list[Solution] = []
        for name, family in baselines_of(self._tables).items():
            if family.suits(self._request):
                own = [earlier[name]] if name in earlier else []
                result = self.tuned(family, own + known if name == BEST_RECIPE else own)
                if result.best:
                    known.append(result.best)
                    yield name, result.best
                if not result.finished:
                    return

    def tuned(self, family: Baseline, known: Sequence[Solution] = ()) -> SearchResult:
        """A family's quickest recipe that fits, or else its quickest."""
        for limit_bytes in (None, math.inf):
            scope = self.scope(family, limit_bytes)
            search = CandidateSearch(scope, self._proven.get((family, limit_bytes)))
            for solution in known:
                search.offer(solution)
            result = search.run()
            self._proven[family, limit_bytes] = result.proven
            if result.best:
                break
        return result

    def scope(self, family: Baseline, limit_bytes: float | None = None) -> Scope:
        """A named family has no stages, context or experts split unless the request fixes them."""
        tables, constraints = self._tables, self._request.constraints
        if family.tensor_parallel is not None:
            constraints = replace(constraints, **(dict.fromkeys(_ADDED, 1) | constraints.fixed))  # type: ignore[arg-type]
        candidates = [
            candidate
            for candidate in tables.space.recipes(constraints)
            if family.tensor_parallel in (None, candidate.degrees()["tp"] > 1)
        ]
        zero = self._request.zero if family.zero is None else family.zero
        modes = [mode for mode in MODES if constraints.recompute in ("auto", mode)]
        # Recomputation only saves memory, so with no limit the first mode is the best.
        may_help = limit_bytes != math.inf and len(modes) > 1 and tables.step.nodes.layer_switches
        recompute = None if may_help else modes[0]
        mask = Mask.of_recipe(family.sequence_parallel, zero, recompute, family.experts)
        effort = replace(self._effort, limit_bytes=limit_bytes or self._effort.limit_bytes)
        return Scope(tables, candidates, constraints, mask, effort)

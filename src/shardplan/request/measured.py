"""How far published runs' times were from their predictions, by the kind of job.

The figures are from `tests/benchmarks/current_runs.py`, `fit_serving.py` and `expert_serving.py`,
where each run is predicted by a fit that saw no run of its model.
"""

from dataclasses import dataclass

_HOPPER = "H100", "H200", "H800"
_BLACKWELL = "B200", "B300", "GB200", "GB300"


@dataclass(frozen=True)
class MeasuredRuns:
    """Runs of causal language models in bfloat16 or narrower, and what a job like them has."""

    over_predicted: tuple[float, float]  # where 8 in 10 of their times fell
    chips: tuple[str, ...]
    most_waiting: float  # the share of a step that goes to communication
    has_experts: bool = False
    decodes: bool = False  # in one stage, and within one node
    least_parameters: int = 7 * 10**9
    least_tokens: int = 4096  # that a device's matmuls take at a time, in training


MEGATRON_RUNS = (
    MeasuredRuns((0.93, 1.04), _HOPPER + _BLACKWELL, 1 / 3),
    MeasuredRuns((0.89, 1.20), _HOPPER + _BLACKWELL, 2 / 3, has_experts=True),
)
TORCHTITAN_RUNS = (MeasuredRuns((0.92, 1.14), _HOPPER, 1 / 3),)
SERVING_RUNS = (
    MeasuredRuns((0.87, 1.13), (*_HOPPER, "B200"), 1 / 2, decodes=True),
    MeasuredRuns((0.79, 1.29), (*_HOPPER, "B200", "B300"), 1 / 2, has_experts=True, decodes=True),
)
# With no target, kernels and collectives are priced as torchtitan's, or as a serving engine's.
DEFAULT_RUNS = (*TORCHTITAN_RUNS, *SERVING_RUNS)

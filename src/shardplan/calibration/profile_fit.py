"""Fit a framework's profile to measured runs.

A price is nearly linear in a profile's constants. So each run is priced once more for each
constant, slightly changed, and any fit to any of the runs is then a small linear problem.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from shardplan.calibration.measurements import Vector
from shardplan.request.profiles import Profile

# The constants of each profile that published runs determine. The others are assumed.
FITTED = {
    "megatron-2022": ["matmul_time", "score_passes"],
    "megatron-deepspeed": ["score_passes", "host_seconds", "handover_seconds"],
    "llm-foundry": [
        *("attention_efficiency", "most_attention_flops_per_second", "attention_backward_time"),
        *("elementwise_traffic", "loop_seconds", "exposed_share"),
    ],
    "compiled": ["flops_per_joule", "blackwell_flops_per_joule"],
    "nanotron": ["logit_copies"],
    "serving": [
        *("launch_share", "cache_efficiency", "doubling_seconds"),
        *("sequence_seconds", "prompt_layer_seconds"),
    ],
}
_SHARES = ("exposed_share", "cache_efficiency")
_NUDGE = 0.05
# A fit starts away from the given constants. From one that is at its bound, it may never move.
_FIRST_CHANGE = 0.2
_SMOOTHING = 0.02  # errors under this count by their square, and larger ones by their size


def with_constants(profile: Profile, fitted: Profile, constants: Sequence[str]) -> Profile:
    """One engine's profile, with the constants that were fitted to several engines' runs."""
    return replace(profile, **{name: getattr(fitted, name) for name in constants})


class ProfileFit:
    """Each of `runs` gives its predicted over its measured figure, under each of some profiles."""

    def __init__(
        self,
        start: Profile,
        constants: Sequence[str],
        runs: Sequence[Callable[[list[Profile]], Sequence[float]]],
    ) -> None:
        self._start, self._constants = start, constants
        profiles = [start, *map(self._changed, _NUDGE * np.eye(len(constants)))]
        ratios = np.array([run(profiles) for run in runs])
        self.ratios, self._slopes = ratios[:, 0], (ratios[:, 1:] - ratios[:, :1]) / _NUDGE

    def profile(self, seen: Sequence[bool] | None = None) -> Profile:
        """The one that nearly minimises the absolute error of all the runs, or of those seen."""
        from scipy.optimize import least_squares

        rows = slice(None) if seen is None else np.array(seen)

        def residuals(changes: Vector) -> Vector:
            error = self.ratios[rows] + self._slopes[rows] @ changes - 1
            return np.asarray(error / (error**2 + _SMOOTHING**2) ** 0.25)

        # No constant is negative, and no share is more than all.
        most = [
            1 / getattr(self._start, name) - 1 if name in _SHARES else np.inf
            for name in self._constants
        ]
        first = np.full(len(most), -_FIRST_CHANGE)
        return self._changed(least_squares(residuals, first, bounds=(-1, most)).x)

    def _changed(self, shares: Vector) -> Profile:
        """With each constant changed by some share of itself."""
        pairs = zip(self._constants, shares.tolist(), strict=True)
        return replace(self._start, **{c: getattr(self._start, c) * (1 + by) for c, by in pairs})

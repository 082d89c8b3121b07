"""Bounded least squares with a soft loss, by damped Gauss-Newton steps."""

from collections.abc import Callable

import numpy as np

from shardplan.calibration.measurements import Vector

Residuals = Callable[[Vector], Vector]

# A residual beyond this counts by its size, not its square, so that odd rows don't steer the fit.
_SOFT = 0.1
_DAMPINGS = 10.0 ** np.arange(-6, 5)
_MOST_STEPS, _PRECISION = 200, 1e-6


def loss(residuals: Vector) -> float:
    """The sum of squares, softened."""
    return float(np.sum(2 * _SOFT**2 * (np.hypot(1, residuals / _SOFT) - 1)))


def jacobian(residuals: Residuals, point: Vector, at_point: Vector) -> Vector:
    """A column of forward differences for each coordinate."""
    moved = point + _PRECISION * np.eye(len(point))
    return np.stack([(residuals(each) - at_point) / _PRECISION for each in moved], axis=1)


def minimise(residuals: Residuals, start: Vector, least: Vector, most: Vector) -> Vector:
    """A local minimum of the loss. Coordinates should be of order 1."""
    point = np.clip(start, least, most)
    now = residuals(point)
    for _ in range(_MOST_STEPS):
        slopes = jacobian(residuals, point, now)
        weighted = slopes.T / np.hypot(1, now / _SOFT)
        gradient, curvature = weighted @ now, weighted @ slopes
        free = np.where(gradient > 0, point > least, point < most) & (gradient != 0)
        if not free.any():
            break
        curvature = curvature[np.ix_(free, free)]
        for damping in _DAMPINGS:
            trial = point.copy()
            damped = curvature + damping * np.diag(np.diag(curvature))
            trial[free] -= np.linalg.solve(damped, gradient[free])
            trial = np.clip(trial, least, most)
            if np.all(abs(trial - point) <= _PRECISION * abs(point)):
                return point
            if loss(then := residuals(trial)) < loss(now):
                point, now = trial, then
                break
        else:
            break
    return point

"""The presets against measurements that their fit didn't see."""

import numpy as np

from tests.benchmarks.fit_hardware import held_out_errors, read

MEDIAN_ERROR_LIMITS = {"kernels, A100": 0.10, "kernels, H100": 0.10, "collectives, all": 0.15}


def test_median_errors_on_held_out_measurements(data):
    errors = held_out_errors(read(data, "gemm.csv"), read(data, "collectives.csv"))
    for label, limit in MEDIAN_ERROR_LIMITS.items():
        assert len(errors[label]) > 100, label
        assert np.median(errors[label]) < limit, label

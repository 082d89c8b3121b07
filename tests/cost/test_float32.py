"""float32 products are priced without TF32 unless it is asked for."""

import pytest

import shardplan as sp
from shardplan.request.profiles import Profile

SIZE = 16384
PRODUCT = sp.operator_info("MatMul", [(SIZE, SIZE), (SIZE, SIZE)], dtype="float32")


@pytest.mark.parametrize(
    ("device", "float32_tflops", "tf32_tflops"),
    [("h100", 67, 494.5), ("a100", 19.5, 156), ("l40s", 91.6, 183)],
)
def test_a_large_product_runs_near_its_makers_rate(device, float32_tflops, tf32_tflops):
    cluster = sp.Cluster.preset(device, 1)
    asked = [({}, float32_tflops), ({"compute": "TF32"}, tf32_tflops)]
    for options, nominal in (*asked, ({"precision": "tf32"}, tf32_tflops)):
        plan = sp.estimate(PRODUCT, cluster, inference=True, framework=Profile(), **options)
        share = 2 * SIZE**3 / plan.step_seconds / (nominal * 1e12)
        assert 0.7 < share < 0.9 and plan.utilization == pytest.approx(share, rel=0.02)
        assert ("add --compute tf32" in " ".join(str(plan).split())) == (not options)


def test_llama_in_float32_takes_what_its_arithmetic_needs_at_67_tflops():
    graph, cluster = sp.load("llama3-8b", batch=8, seq=1024), sp.Cluster.preset("h100", 1)
    plan = sp.estimate(graph, cluster, precision="fp32", inference=True)
    multiplied = 8_030_261_248 - 128_256 * 4096  # the embedding is only looked up
    at_peak = 2 * multiplied * 8 * 1024 / 67e12
    assert at_peak < plan.step_seconds < at_peak / 0.7


def test_a_plan_keeps_tf32_through_its_file(tmp_path):
    plan = sp.plan(PRODUCT, sp.Cluster.preset("h100", 2), precision="tf32")
    plan.save(tmp_path / "plan.json")
    assert sp.Plan.load(tmp_path / "plan.json").replan().step_seconds == plan.step_seconds

"""`shardplan measure`, the rows that it writes, and kernels that only a GPU would choose."""

import pytest

import shardplan as sp
from shardplan.calibration.measured_plans import PlanTime, add_row
from shardplan.calibration.steps import read_step_table
from tests.models import chain, h100, llama

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "asked",
    [
        {"pp": 2, "micro_batch": 1},
        {"lora": 2, "tp": 2},
        {"inference": True},
        {"offload": "optimizer,parameters,activations"},
    ],
    ids=str,
)
@pytest.mark.sample(0, 1)
def test_one_rank_alone_gives_a_row_for_calibrate(command, engine, tmp_path, asked):
    engine("peft")
    graph, path, rows = llama(tmp_path), tmp_path / "plan.json", tmp_path / "steps.csv"
    (plan := sp.estimate(graph, h100(4), precision="fp32", compile=False, **asked)).save(path)
    status, printed, errors = command("measure", path, "--output", rows)
    assert status == 0 and "ran alone, on CPU" in printed and "Peak memory" in printed, errors
    with pytest.raises(sp.ShardplanError, match="measured on CPU, and not on H100"):
        read_step_table(rows, h100(4))
    rows.write_text(rows.read_text().replace("CPU", "NVIDIA H100 80GB HBM3"))
    (row,) = read_step_table(rows, h100(4))
    assert row.stage is not None and row.seconds[0] > 0
    if plan.stages == 1:
        busy = plan.step_seconds - plan.seconds_by_kind["communication"]
        assert row.predicted_seconds(h100(4))[0] == pytest.approx(busy)


def test_rows_are_added_and_priced_again_as_an_estimate_is(tmp_path):
    graph, rows, other = llama(tmp_path), tmp_path / "steps.csv", sp.Cluster.preset("a100-80gb:4")
    for zero in (0, 1):
        (plan := sp.estimate(graph, h100(4), zero=zero)).save(path := tmp_path / f"={zero}.json")
        add_row(rows, path, PlanTime(plan, None, [0.5 + zero]), "NVIDIA A100-SXM4-80GB")
    first, second = read_step_table(rows, other)
    assert (first.seconds[0], second.seconds[0]) == (0.5, 1.5) and ",=" not in rows.read_text()
    assert first.predicted_seconds(other)[0] == pytest.approx(
        sp.estimate(graph, other, zero=0).step_seconds, rel=0.01
    )
    plan.save(tmp_path / "=0.json")
    with pytest.raises(sp.ShardplanError, match=r"line 2.*no longer the plan that was measured"):
        read_step_table(rows, other)


def test_what_cant_be_measured_is_refused_before_it_runs(command, tmp_path):
    path, notes = tmp_path / "plan.json", tmp_path / "notes.csv"
    notes.write_text("my,own\n1,2\n")
    for plan, advice in [
        (sp.estimate(chain(2), h100(2)), "this plan is of a graph"),
        (sp.estimate(llama(tmp_path), h100(2), target="megatron"), "another engine's prices"),
        (sp.estimate(llama(tmp_path), h100(2)), "name a new file"),
    ]:
        plan.save(path)
        status, _, errors = command("measure", path, "--output", notes)
        assert status == 2 and advice in errors
    assert notes.read_text() == "my,own\n1,2\n"


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_a_rings_gpu_kernels_take_their_arguments(engine, monkeypatch, kernel):
    """The meta device checks their signatures and shapes, though not their numbers."""
    torch = engine("torch")
    from shardplan.engines.torch.kernels.blocks import Block

    monkeypatch.setattr(Block, "kernel", kernel)
    query, key = (torch.empty(2, heads, 40, 16, device="meta").bfloat16() for heads in (4, 2))
    block = Block(query, key, key, None, True, 0.25, None)
    result, statistic = block.forward()
    assert (result.shape, statistic.shape) == (query.shape, (2, 4, 40))
    assert [x.shape for x in block.backward(result, result, statistic)] == [
        query.shape,
        key.shape,
        key.shape,
    ]

"""`shardplan calibrate --steps` finds the constants under which some steps were timed."""

from dataclasses import replace

import numpy as np
import pytest

import shardplan as sp
from tests.calibration.logs import KINDS, log
from tests.models import LLAMA, h100, saved

MODEL = LLAMA | {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 1}
GIVEN = h100(16)


def slowed(cluster, part, **fit):
    own = getattr(cluster, part)
    return replace(cluster, **{part: replace(own, fit=replace(own.fit, **fit))})


SLOW_DEVICE = slowed(GIVEN, "device", compute_efficiency=0.5)
TRUE = slowed(SLOW_DEVICE, "network", efficiency=0.4)


@pytest.fixture
def calibrate(command, tmp_path):
    """Gives the cluster that was written and the output, or else the errors."""
    saved(tmp_path, MODEL)

    def run(table, *logs, status=0):
        (tmp_path / "steps.csv").write_text(table)
        words = ("--steps", tmp_path / "steps.csv", "--output", tmp_path / "out.toml")
        code, output, errors = command("calibrate", *logs, *words, "--cluster", "h100:16")
        assert (code, (tmp_path / "out.toml").exists()) == (status, status == 0), errors
        return errors if status else (sp.Cluster.load(tmp_path / "out.toml"), output)

    return run


@pytest.fixture
def seconds(tmp_path):
    def priced(cluster, devices, batch, seq, **recipe):
        graph = sp.load(saved(tmp_path, MODEL), batch=batch, seq=seq)
        return sp.estimate(graph, replace(cluster, devices=devices), **recipe).step_seconds

    return priced


def test_milliseconds_given_as_seconds_are_refused(command, tmp_path):
    (tmp_path / "steps.csv").write_text("model,batch,seq,dp,step_seconds\ngpt2,64,1024,8,25\n")
    words = "--steps", tmp_path / "steps.csv", "--cluster=h100:8", "--output", tmp_path / "own.toml"
    status, _, error = command("calibrate", *words)
    assert status == 2 and "times slower" in error and not (tmp_path / "own.toml").exists()


def test_steps_tell_a_slow_device_from_a_slow_network(calibrate, seconds):
    rows = [(1, 8, 2048), (16, 16, 128)]
    lines = [f"model.json,{n},{b},{s},{seconds(TRUE, n, b, s)}\n" for n, b, s in rows]
    found, _ = calibrate("model,devices,batch,seq,step_seconds\n" + "".join(lines))
    assert found.device.fit.compute_efficiency == pytest.approx(0.5, rel=0.02)
    assert found.network.fit.efficiency == pytest.approx(0.4, rel=0.02)
    unseen = (16, 32, 1024)
    assert seconds(found, *unseen, zero=3) == pytest.approx(seconds(TRUE, *unseen, zero=3), 0.02)


def test_one_step_moves_one_constant_and_is_priced_under_its_flags(calibrate, seconds):
    recipe = {"tp": 2, "micro_batch": 2, "recompute": "full", "sequence_parallel": False}
    measured = seconds(SLOW_DEVICE, 2, 64, 2048, framework="llm-foundry", **recipe)
    found, output = calibrate(
        "Model;Batch;Seq;DP;TP;Micro-batch;Recompute;Sequence parallel;Framework;Step seconds\n"
        f"model.json;64;2048;1;2;2;Full;FALSE;LLM Foundry;{measured}\n"
    )
    assert found.device.fit.compute_efficiency == pytest.approx(0.5, rel=0.005)
    assert slowed(found, "device", compute_efficiency=0.5) == SLOW_DEVICE
    assert "don't determine them: network.efficiency, link.efficiency, device.launch," in output


def test_the_errors_printed_are_those_of_estimate_on_the_file(calibrate, seconds):
    measured = {8: 0.040, 16: 0.095}
    lines = [f"model.json,1,{batch},2048,{time}\n" for batch, time in measured.items()]
    found, output = calibrate("model,dp,batch,seq,step_seconds\n" + "".join(lines))
    before, after = (
        np.max([abs(seconds(cluster, 1, batch, 2048) / t - 1) for batch, t in measured.items()])
        for cluster in (GIVEN, found)
    )
    (line,) = (line for line in output.splitlines() if line.startswith("training steps"))
    assert line.endswith(f"{before:.1%} -> {after:.1%}") and 0.05 < after < before


def test_what_logs_determine_is_not_fitted_again(calibrate, seconds, tmp_path):
    (tmp_path / "run.log").write_text("".join(log(TRUE, kind, 2, 8) for kind in KINDS))
    table = f"model,batch,seq,step_seconds\nmodel.json,16,8192,{seconds(TRUE, 16, 16, 8192) * 1.2}"
    found, _ = calibrate(table, tmp_path / "run.log")
    assert found.network.fit.efficiency == pytest.approx(0.4, rel=0.005)
    assert found.device.fit.compute_efficiency < 0.45


HEADER = "model,batch,seq,step_seconds"
BAD_TABLES = {
    "no rows; expected a CSV with the columns model, step_seconds": "model,ms\ngpt2,1",
    "line 2: step_seconds is '1.2s'": f"{HEADER}\ngpt2,16,128,1.2s",
    "line 2: model is empty": f"{HEADER}\n,16,128,1",
    "line 2: unknown model 'gpt3'": f"{HEADER}\ngpt3,16,128,1",
    "line 2: model.json needs its batch and its seq": f"{HEADER}\nmodel.json,16,,1",
    "line 2: unknown column 'microbatch'; did you mean micro_batch": (
        f"{HEADER},microbatch\nmodel.json,16,128,1,1"
    ),
    "line 2: sequence_parallel is 'on'": f"{HEADER},sequence_parallel\nmodel.json,16,128,1,on",
    "line 2: --tp 3 makes 3, which doesn't divide the 16": f"{HEADER},tp\nmodel.json,16,128,1,3",
    "more rows than the limit of 100": HEADER + "\nmodel.json,16,128,1" * 101,
}


@pytest.mark.parametrize("message", BAD_TABLES)
def test_a_bad_table_is_named_with_what_is_wrong(calibrate, message):
    assert f"steps.csv: {message}" in calibrate(BAD_TABLES[message], status=2)

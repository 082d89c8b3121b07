"""The predicting scripts read any run of their form, and come near to measured ones."""

import csv
import random
import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from shardplan.calibration.profile_fit import FITTED, ProfileFit
from shardplan.calibration.published_runs import ServingRun, TrainingRun
from shardplan.request.profiles import PROFILES
from shardplan.result.restore import under_profiles
from tests.benchmarks import predict_runs, predict_serving

HEADER = "framework,layers,hidden,heads,seq,global_batch,micro_batch,gpu,dp,tp,pp,recompute,step_s"
RUN = "Megatron-LM,2,256,8,128,8,1,A100,2,2,2,full"
SERVING_HEADER = (
    "engine,layers,hidden,ffn,heads,kv_heads,head_dim,vocab,gpu,tp,weights,concurrency,"
    "prompt_tokens,output_tokens,token_ms"
)
SERVED = "vllm,7,256,1024,8,2,64,512,H200,4,fp8,32,1000,100"


def predicted(folder, capsys, text):
    (folder / "runs.csv").write_bytes(text.encode())
    status = predict_runs.main(folder / "runs.csv")
    output, errors = capsys.readouterr()
    return status, output.splitlines(), errors


def test_every_row_keeps_its_place_whatever_was_measured(tmp_path, capsys):
    uneven = "unheard of,1,250,6,128,7,,H100-80GB,2,4,2,,"
    rows = [HEADER, f"{RUN},1.5", uneven, f"{RUN.replace('256', 'wide')},", f"{RUN},900", ",,,"]
    status, lines, errors = predicted(tmp_path, capsys, "\ufeff" + "\r\n".join(rows))
    header, first, second, bad, last = lines
    assert header == "step_seconds,peak_memory_bytes" and first == last != second
    assert all(float(cell) > 0 for cell in f"{first},{second}".split(","))
    assert status == 2 and bad == "," and "row 3: hidden is 'wide'" in errors


@pytest.mark.parametrize("source", ["llm-foundry", "vtrain-single", "korthikanti22", "ultrascale"])
def test_a_few_runs_of_the_shallowest_model_are_near_their_measurements(source, data):
    every = TrainingRun.read(data / "measurements" / "training-runs.csv")
    runs = [run for run in every if run.text("set") == source]
    fewest = min(run.count("layers") for run in runs)
    runs, errors = [run for run in runs if run.count("layers") == fewest], []
    for run in random.Random(0).sample(runs, min(3, len(runs))):
        seconds, peak_bytes = predict_runs.predict(run)
        figure = seconds if run.text("step_s") else peak_bytes / 2**30
        errors.append(abs(figure / float(run.text("step_s") or run.text("peak_mem")) - 1))
    assert statistics.median(errors) < 0.1


def test_every_serving_row_keeps_its_place_from_any_folder(tmp_path):
    uneven = "unheard of,1,250,999,6,3,128,501,A100-SXM4-40GB,4,NVFP4,1,1,1,"
    too_large = "sglang,900,8192,,64,,,,L40S,,bfloat16,4096,100000,10,"
    bad = SERVED.replace(",32,", ",,")
    rows = [SERVING_HEADER, f"{SERVED},1.5", uneven, too_large, f"{bad},", f"{SERVED},900"]
    (tmp_path / "runs.csv").write_text("\n".join(rows))
    words = [sys.executable, predict_serving.__file__, "runs.csv"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    *good, empty, last = (row["token_ms"] for row in csv.DictReader(done.stdout.splitlines()))
    assert len(good) == 3 and all(float(cell) > 0 for cell in good) and good[0] == last
    assert done.returncode == 2 and not empty and "row 4: concurrency is ''" in done.stderr


def test_two_shallow_models_give_the_time_of_a_deep_one(tmp_path):
    (tmp_path / "runs.csv").write_text(f"{SERVING_HEADER}\n{SERVED}")
    (run,) = ServingRun.read(tmp_path / "runs.csv")
    assert run.token_seconds() == pytest.approx(run.token_seconds_at(7)[1])


def test_a_fit_recovers_the_constants_that_made_its_runs(tmp_path):
    rows = [RUN.replace(",128,", f",{seq},") for seq in (128, 1024, 4096)]
    (tmp_path / "runs.csv").write_text("\n".join([HEADER, *rows]))
    shipped = PROFILES["megatron-2022"]
    true = replace(shipped, matmul_time=1.2, score_passes=4.0)

    def ratios(run, profiles):
        measured_ns = run.estimate(true).step_seconds * 1e9
        return [each.step_ns / measured_ns for each in under_profiles(run.estimate(), profiles)]

    runs = [partial(ratios, run) for run in TrainingRun.read(tmp_path / "runs.csv")]
    fitted = ProfileFit(shipped, FITTED["megatron-2022"], runs).profile()
    assert (fitted.matmul_time, fitted.score_passes) == pytest.approx((1.2, 4.0), rel=0.02)
    assert PROFILES["megatron-2022"] == shipped != fitted


@pytest.mark.parametrize("series", [("sglang", "H200"), ("trtllm", "H100"), ("vllm", "B200")])
def test_a_few_serving_runs_are_near_their_measurements(series, data):
    """vLLM's runs on H200 are not, as docs/results.md reports."""
    every = ServingRun.read(data / "measurements" / "serving-runs.csv")
    runs = [run for run in every if (run.text("engine"), run.row.cells["gpu"]) == series]
    errors = [
        abs(1000 * run.token_seconds() / float(run.text("token_ms")) - 1)
        for run in random.Random(0).sample(runs, 5)
    ]
    assert statistics.median(errors) < 0.12

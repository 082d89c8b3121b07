"""`predict_runs.py` reads any run of its form, and comes near to measured ones."""

import csv
import random
import statistics

import pytest

from tests.benchmarks import predict_runs

HEADER = "framework,layers,hidden,heads,seq,global_batch,micro_batch,gpu,dp,tp,pp,recompute,step_s"
RUN = "Megatron-LM,2,256,8,128,8,1,A100,2,2,2,full"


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
    with (data / "measurements" / "training-runs.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["set"] == source]
    fewest = min(int(row["layers"]) for row in rows)
    rows, errors = [row for row in rows if int(row["layers"]) == fewest], []
    for row in random.Random(0).sample(rows, min(3, len(rows))):
        seconds, peak_bytes = predict_runs.predict(predict_runs.described(row))
        figure = seconds if row["step_s"] else peak_bytes / 2**30
        errors.append(abs(figure / float(row["step_s"] or row["peak_mem"]) - 1))
    assert statistics.median(errors) < 0.1

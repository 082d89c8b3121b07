"""The one-screen summary."""

import re

import pytest

import shardplan as sp
from shardplan.render.folding import fold
from tests.models import chain, h100, llama


def test_it_fits_one_screen_and_holds_the_answer(tmp_path):
    plan = sp.plan(llama(tmp_path, batch=64, seq=2048, num_hidden_layers=12), h100(16), mesh="2x8")
    text = str(plan)
    assert len(text.splitlines()) <= 50
    assert f"{plan.step_seconds * 1e3:.4g} ms" in text.splitlines()[0]
    assert f"{plan.tokens_per_second:,.0f} tokens/s, {plan.utilization:.1%}" in text
    assert f"{plan.peak_memory_bytes / 2**30:.2f} GiB" in text
    for expected in ("model.layers.{0-11}.mlp.up_proj", "2 nodes of 8", "float32 master weights"):
        assert expected in text
    assert all(name in text for name in plan.baselines)


def test_a_plan_that_beats_data_parallelism_by_a_hair_shows_both_figures():
    plan = sp.plan(chain(2, rows=2**20), h100(8))
    rival = plan.baselines["data parallel"]["step_seconds"]
    assert plan.step_seconds < rival < 1.01 * plan.step_seconds
    assert f"{plan.step_seconds * 1e3:#.4g} ms" in str(plan).splitlines()[0]
    row = re.search(r"^data parallel +(\S+) ms +\+(\S+)%", str(plan), re.MULTILINE)
    assert row[1] == f"{rival * 1e3:#.4g}" and float(row[2]) > 0


def test_words_follow_the_layout():
    pins = {"layers.*": [["dp", 1], [1, 1]], "w.*": ["dp", 1]}
    text = " ".join(
        str(sp.plan(chain(2), h100(8), mesh="dp=4,tp=2", pins=pins, inference=True)).split()
    )
    assert "dp=4 splits the batch" in text and "tp=2 splits nothing" in text
    assert "stores 1/4 of the weights" in text and "2 all-gathers" in text
    assert "counts no KV cache" in text


def test_an_approximate_device_says_so():
    assert "approximate" in str(sp.plan(chain(1), sp.Cluster.preset("tpu-v5e", 4)))
    assert "approximate" not in str(sp.plan(chain(1), h100(4)))


def test_names_stay_text():
    graph, name = sp.Graph("[red]model"), "[bold]:smile:[/nothing]{0}"
    graph.op("MatMul", graph.input("x", (8, 8)), "x", name=name)
    text = str(sp.plan(graph, h100(2)))
    assert name in text and "[red]model" in text


def test_only_layers_that_agree_are_folded():
    described = {f"h.{layer}.up": layer in (3, 4) for layer in range(12)} | {"head": False}
    assert [label for label, *_ in fold(described)] == ["h.{0-2,5-11}.up", "h.{3-4}.up", "head"]


@pytest.mark.parametrize(
    ("mesh", "flags"), [("dp=2,tp=2", {"dp": 2, "tp": 2}), ("CP=2,TP=2", {"tp": 2, "cp": 2})]
)
def test_axes_that_are_named_for_roles_come_with_the_flags_that_hold_them(tmp_path, mesh, flags):
    graph = llama(tmp_path)
    text = " ".join(str(sp.plan(graph, h100(4), mesh=mesh)).split())
    typed = " ".join(f"--{flag} {count}" for flag, count in flags.items())
    assert "only labels" in text and f"add {typed}." in text
    held = sp.plan(graph, h100(4), mesh=mesh, **flags)
    roles = held.operators["model.layers.0.mlp.up_proj"]["roles"]
    assert roles == ["batch" if "dp" in flags else "sequence", "features"]
    assert "only labels" not in str(held)


@pytest.mark.parametrize(
    ("flags", "added"),
    [({"pp": 2}, " + pipeline"), ({"ep": 2, "cp": 2}, " + context parallel + expert parallel")],
)
def test_a_baseline_is_named_for_all_that_it_splits(tmp_path, flags, added):
    graph = llama(tmp_path, model_type="mixtral", num_local_experts=4)
    plan = sp.plan(graph, h100(4), **flags)
    assert "data parallel" not in plan.baselines and f"ZeRO-1{added}" in str(plan)
    assert plan.baselines[f"data parallel{added}"]["recipe"].items() >= flags.items()

"""Muon's whole matrices, and DPO's pairs and reference model, by hand."""

import pytest

import shardplan as sp
from tests.models import LLAMA, chain, h100, llama

WIDTH = 4096


def test_muon_gathers_each_matrix_and_multiplies_it():
    adam, muon = (
        sp.estimate(chain(2, width=WIDTH), h100(4), zero=3, optimizer=name, precision="bf16")
        for name in ("adamw", "muon")
    )
    gathers = [each for each in muon.collectives if each not in adam.collectives]
    assert [(x["kind"], x["phase"], x["bytes"]) for x in gathers] == 2 * [
        ("all_gather", "update", 2 * WIDTH**2)
    ]
    waited = muon.seconds_by_kind["communication"] - adam.seconds_by_kind["communication"]
    assert waited == pytest.approx(sum(each["seconds"] for each in gathers))
    at_the_peak_rate = 2 * 5 * 3 * 2 * WIDTH**3 / 989e12
    assert 1 < muon.seconds_by_kind["optimizer"] / at_the_peak_rate < 2
    assert muon.memory_bytes_by_kind["optimizer"] == 2 * WIDTH**2 * (4 + 4) / 4


def test_muon_leaves_vectors_and_the_two_tables_to_adamw(tmp_path):
    plan = sp.estimate(llama(tmp_path), h100(1), optimizer="muon")
    others = (2 * LLAMA["vocab_size"] + 5) * LLAMA["hidden_size"]
    assert plan.memory_bytes_by_kind["optimizer"] == 8 * plan.parameter_count + 4 * others


@pytest.mark.parametrize("pairs", [2, 8])
def test_dpo_is_two_sequences_a_pair_and_one_more_forward_pass(tmp_path, pairs):
    dpo = sp.estimate(llama(tmp_path, batch=pairs), h100(2), objective="DPO", micro_batch=1)
    twice = llama(tmp_path, batch=2 * pairs)
    sft = sp.estimate(twice, h100(2), micro_batch=2)
    forward = sp.estimate(twice, h100(2), micro_batch=2, inference=True)
    assert dpo.micro_batches == sft.micro_batches == pairs // 2
    extra = dpo.seconds_by_kind["compute"] - sft.seconds_by_kind["compute"]
    assert extra == pytest.approx(forward.seconds_by_kind["compute"], rel=0.05)  # and its loss
    assert dpo.memory_bytes_by_kind["weights"] == 2 * sft.memory_bytes_by_kind["weights"]


def test_adapters_share_the_reference_and_it_is_gathered_too(tmp_path):
    asked = {"lora": 8, "zero": 3}
    dpo = sp.estimate(llama(tmp_path, batch=2), h100(2), objective="dpo", **asked)
    sft = sp.estimate(llama(tmp_path, batch=4), h100(2), **asked)
    assert dpo.memory_bytes_by_kind["weights"] == sft.memory_bytes_by_kind["weights"]
    (gathers, usual) = (
        next(x["count"] for x in plan.collectives if x["tensor"] == "lm_head.weight")
        for plan in (dpo, sft)
    )
    assert gathers == 2 * usual
    assert dpo.replan(batch=4).tokens_per_second > 0


def test_dpo_needs_a_language_model_and_a_pair_for_each_replica(tmp_path):
    with pytest.raises(sp.ShardplanError, match="doesn't end in a cross-entropy"):
        sp.estimate(chain(2), h100(1), objective="dpo")
    with pytest.raises(sp.ShardplanError, match="--dp 2 doesn't divide the batch of 1"):
        sp.estimate(llama(tmp_path, batch=1), h100(2), objective="dpo")

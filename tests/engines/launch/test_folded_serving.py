"""`--ep` on the devices of `--tp`, in a decoding step."""

import pytest

import shardplan as sp
from tests.models import h100, llama

MIXTURE = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
MIXTURE |= {"num_key_value_heads": 4}
UP = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.mark.parametrize("target", ["vllm", "sglang"])
@pytest.mark.parametrize(("dp", "tp"), [(1, 4), (2, 2)])
def test_attention_splits_by_heads_and_experts_stay_whole(export, tmp_path, target, dp, tp):
    job = {"decode": True, "context": 128, "target": target}
    plan = sp.estimate(llama(tmp_path, **MIXTURE), h100(4), dp=dp, tp=tp, ep=4, **job)
    assert plan.share(UP, 3)[0] == slice(6, 8) and plan.tensors[UP]["axes"][1:] == [[], []]
    server = export(plan, target)[0]
    assert (server.attention, server.experts, server.sequences) == ((dp, tp, 1), (4, 1), 8)

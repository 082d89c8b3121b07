"""A plan that `to_torch` refuses runs once it is made again as the refusal says."""

import pytest

import shardplan as sp
from tests.models import h100, saved

pytestmark = pytest.mark.engine

# The keywords that are refused, the advice, and the keywords of one who takes it.
REFUSALS = [
    (
        {"inference": True, "weights": "fp8"},
        "--target torch, and without --weights",
        {"inference": True, "target": "torch"},
    ),
    ({"decode": True, "context": 8}, "--inference in place of --decode", {"inference": True}),
]


@pytest.mark.parametrize(("refused", "advice", "advised"), REFUSALS)
def test_planning_again(fake_ranks, engine, tmp_path, refused, advice, advised):
    engine("transformers")
    from tests.engines.torch.jobs.models import LLAMA, language_model

    graph, module = sp.load(saved(tmp_path, LLAMA), batch=8, seq=8), language_model(LLAMA)
    fake_ranks(2)
    with pytest.raises(sp.ShardplanError, match=advice):
        sp.to_torch(sp.estimate(graph, h100(2), **refused), module)
    assert sp.to_torch(sp.estimate(graph, h100(2), **advised), module).device_mesh.size() == 2

"""The optimisers whose update isn't element by element."""

import pytest

import shardplan as sp
from tests.engines.torch.loop.test_saving import planned
from tests.engines.torch.loop.test_steps import graph_of
from tests.engines.torch.test_experts import TYPES
from tests.models import h100

pytestmark = [pytest.mark.engine, pytest.mark.xdist_group("test_steps")]


@pytest.mark.parametrize(
    ("recipe", "tolerance"),
    [
        ({"optimizer": "muon", "tp": 2, "zero": 1}, 0.05),  # its matmuls are in bfloat16
        ({"optimizer": "adafactor", "zero": 0}, 1e-4),
    ],
    ids=str,
)
@pytest.mark.sample()
def test_they_give_one_devices_weights(job, tmp_path, recipe, tolerance):
    job.run("steps.compare_optimizer", planned(tmp_path, recipe), recipe["optimizer"], tolerance)


def test_adafactor_is_refused_for_split_parameters(fake_ranks, tmp_path):
    from tests.engines.torch.jobs.steps import built

    plan = planned(tmp_path, {"optimizer": "adafactor", "zero": 1})
    fake_ranks(4)
    with pytest.raises(sp.ShardplanError, match="Adafactor can't update a parameter that is split"):
        sp.to_torch(plan, built("llama")[0])


def test_a_plan_for_torch_keeps_adafactors_parameters_whole(fake_ranks, tmp_path):
    from tests.engines.torch.jobs.steps import built

    graph = graph_of(tmp_path, "llama")
    plan = sp.plan(graph, h100(4), optimizer="adafactor", target="torch", **TYPES)
    fake_ranks(4)
    sharded = sp.to_torch(plan, built("llama")[0])
    assert all(each.to_local().shape == each.shape for each in sharded.parameters())

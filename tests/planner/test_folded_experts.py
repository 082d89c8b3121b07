"""Expert parallelism that takes the devices of tensor and context parallelism."""

import pytest

import shardplan as sp
from tests.models import h100, llama

EXPERTS, CHOICES, WIDTH, FEATURES = 8, 2, 256, 768
MIXTURE = {"model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": CHOICES}
MIXTURE["moe_intermediate_size"] = FEATURES
GATE_UP, DOWN = (f"model.layers.0.mlp.experts.{name}" for name in ("gate_up", "down"))
FOLDED = [
    {"dp": 1, "tp": 2, "ep": 2},
    {"dp": 2, "tp": 2, "ep": 4},
    {"dp": 1, "cp": 4, "ep": 4},
    {"dp": 2, "tp": 2, "cp": 2, "ep": 4},
    {"dp": 1, "tp": 2, "cp": 2, "ep": 2},
]


def estimate(folder, recipe, **options):
    devices = recipe["dp"] * recipe.get("tp", 1) * recipe.get("cp", 1)
    return sp.estimate(llama(folder, **MIXTURE), h100(devices), **recipe, **options), devices


@pytest.mark.parametrize("recipe", FOLDED, ids=str)
def test_each_device_has_whole_experts_and_sends_its_own_tokens(tmp_path, recipe):
    plan, devices = estimate(tmp_path, recipe)
    assert recipe.items() <= plan.recipe.items()
    for name in (GATE_UP, DOWN):
        experts, *others = plan.operators[name]["splits"][1]
        assert (experts, set(others)) == (recipe["ep"], {1})
    assert plan.operators["model.layers.0.self_attn.q_proj"]["splits"][1][0] == recipe.get("tp", 1)
    sent = [each for each in plan.collectives if "layers.0.mlp.experts" in each["tensor"]]
    sent = [each for each in sent if not plan.tensors[each["tensor"]].get("parameter")]
    own_bytes = 8 * 128 * CHOICES * WIDTH * 2 // devices
    moved = [(each["group_size"], each["bytes"]) for each in sent if each["kind"] == "all_to_all"]
    assert moved == [(recipe["ep"], own_bytes)] * 4  # out and back, in each pass
    plan.save(tmp_path / "plan.json")
    assert "expert" in str(sp.Plan.load(tmp_path / "plan.json").explain(DOWN))


def test_it_holds_what_as_many_ways_over_replicas_hold_of_the_experts(tmp_path):
    def expert_bytes(recipe):
        plan, _ = estimate(tmp_path, recipe, zero=0)
        half = sp.estimate(
            llama(tmp_path, **MIXTURE | {"moe_intermediate_size": FEATURES // 2}),
            h100(4),
            **recipe,
        )
        return 2 * (plan.memory_bytes_by_kind["weights"] - half.memory_bytes_by_kind["weights"])

    by_hand = 2 * (EXPERTS // 4) * 3 * WIDTH * FEATURES * 2
    assert expert_bytes(FOLDED[1]) == expert_bytes({"dp": 4, "ep": 4}) == by_hand


def test_both_trainers_take_it(tmp_path):
    plan, _ = estimate(tmp_path, FOLDED[1], zero=1)
    assert "model-parallel-size 4\n  --expert-tensor-parallel-size 1" in plan.export("megatron")
    assert "expert_parallel_degree=4" in plan.export("torchtitan")
    sliced, _ = estimate(tmp_path, {"dp": 2, "tp": 2, "ep": 2}, zero=1)
    assert "--expert-tensor-parallel-size 2" in sliced.export("megatron")


def test_a_search_with_that_ep_covers_it(tmp_path):
    graph, asked = llama(tmp_path, **MIXTURE), {"tp": 2, "ep": 4, "pp": 1}
    plan = sp.plan(graph, h100(4), **asked)
    assert plan.step_seconds <= sp.estimate(graph, h100(4), **asked).step_seconds
    assert plan.baselines["best recipe"]["recipe"]["ep"] == 4


def test_a_part_of_an_axis_is_refused(tmp_path):
    with pytest.raises(sp.ShardplanError, match="can't take all of --tp and --cp"):
        estimate(tmp_path, {"dp": 1, "cp": 4, "ep": 2})


def test_the_best_recipe_may_fold_without_being_asked(tmp_path):
    """torchtitan never slices an expert, so with one sequence only a folded --ep allows --tp."""
    plan = sp.plan(llama(tmp_path, batch=1, **MIXTURE), h100(2), target="torchtitan", tp=2)
    assert (plan.recipe["tp"], plan.recipe["ep"]) == (2, 2)


def test_expert_tp_folds_an_ep_that_the_replicas_could_hold(tmp_path):
    recipe = {"dp": 4, "tp": 2, "ep": 4, "expert_tp": 1}
    plan, _ = estimate(tmp_path, recipe, zero=1)
    assert recipe.items() <= plan.recipe.items()
    assert plan.operators[DOWN]["splits"][1] == [4, 1, 1]
    assert estimate(tmp_path, recipe | {"expert_tp": 2})[0].operators[DOWN]["splits"][1] == [
        4,
        1,
        2,
    ]
    plan.save(tmp_path / "plan.json")
    plan = sp.Plan.load(tmp_path / "plan.json")
    assert "model-parallel-size 4\n  --expert-tensor-parallel-size 1" in plan.export("megatron")
    assert "expert_parallel_degree=4" in plan.export("torchtitan")


def test_a_search_chooses_expert_tp_and_its_recipe_repeats(tmp_path):
    graph = llama(tmp_path, **MIXTURE)
    plan = sp.plan(graph, h100(8), target="torchtitan", dp=4, tp=2, ep=4)
    assert plan.recipe["expert_tp"] == 1
    again = sp.estimate(graph, h100(8), target="torchtitan", **plan.recipe)
    assert again.step_seconds == pytest.approx(plan.step_seconds, rel=2e-3)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"dp": 2, "tp": 4, "ep": 2, "expert_tp": 2}, "neither 1 nor --tp 4"),
        ({"dp": 2, "tp": 4, "ep": 2, "expert_tp": 1}, "or is a multiple of --tp x --cp"),
        ({"dp": 2, "tp": 2, "ep": 4, "expert_tp": 2}, "which --ep 4 takes beyond --dp 2"),
    ],
)
def test_an_expert_tp_that_the_other_flags_rule_out(tmp_path, recipe, message):
    with pytest.raises(sp.ShardplanError, match=f"{message}; the nearest that work"):
        estimate(tmp_path, recipe)

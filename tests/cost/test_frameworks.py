"""Each constant of a framework's profile does what it says, against figures worked out by hand."""

import json

import pytest

import shardplan as sp
from shardplan.request.profiles import PROFILES, Profile
from tests.models import LLAMA, chain, h100, llama, saved

LAYERS, HEADS, WIDTH, VOCABULARY = 2, 8, 256, 512
BATCH, SEQ = 8, 128
SCORES = LAYERS * BATCH * HEADS * SEQ**2


@pytest.fixture
def both():
    """Estimates a recipe plainly, and with a profile of these constants."""

    def estimates(graph, devices, constants, **recipe):
        profiles = Profile(), Profile(**constants)
        return [sp.estimate(graph, h100(devices), framework=f, **recipe) for f in profiles]

    return estimates


def activations(plan):
    return plan.memory_bytes_by_kind["activations"]


def test_a_slow_host_sets_the_pace_of_small_products(both):
    _, plan = both(chain(3, rows=64, width=64), 1, {"host_seconds": 1e-3})
    # Three products forward, three for the weights' gradients, and two for the activations'.
    assert plan.seconds_by_kind["compute"] == pytest.approx(8e-3, rel=1e-4)


def test_the_loop_runs_once_a_step(both, tmp_path):
    plain, plan = both(llama(tmp_path), 2, {"loop_seconds": 0.25}, micro_batch=1)
    assert plan.step_seconds - plain.step_seconds == pytest.approx(0.25)
    assert plan.seconds_by_kind["communication"] == plain.seconds_by_kind["communication"]


def test_each_stage_waits_for_each_handover(both, tmp_path):
    plain, plan = both(llama(tmp_path), 2, {"handover_seconds": 1e-3}, pp=2)
    assert plan.step_seconds - plain.step_seconds == pytest.approx((BATCH + 1) * 1e-3)


def test_traffic_that_is_all_exposed_hides_nothing(both, tmp_path):
    plain, plan = both(llama(tmp_path), 2, {"exposed_share": 1.0})
    hidden = [each.seconds_by_kind["hidden_communication"] for each in (plain, plan)]
    assert plan.step_seconds - plain.step_seconds == pytest.approx(hidden[0]) != hidden[1] == 0


def test_a_bucket_of_weights_costs_what_one_large_weight_does(both):
    bucket = {"bucket_bytes": 2 * 1024**2}
    large, _ = both(chain(1, rows=64, width=1024), 8, bucket)
    apart, together = both(chain(16, rows=64, width=256), 8, bucket)

    def traffic(plan):
        return plan.seconds_by_kind["communication"] + plan.seconds_by_kind["hidden_communication"]

    assert traffic(together) == pytest.approx(traffic(large), rel=1e-3)
    assert traffic(apart) > 4 * traffic(large)


def test_unfused_attention_keeps_five_bytes_a_score_until_it_is_recomputed(both, tmp_path):
    plain, plan = both(llama(tmp_path), 1, {"score_passes": 4})
    assert activations(plan) - activations(plain) == 5 * SCORES
    plain, plan = both(llama(tmp_path), 1, {"score_passes": 4}, recompute="selective")
    assert plan.peak_memory_bytes - plain.peak_memory_bytes < 5 * SCORES
    assert plan.seconds_by_kind["recomputation"] > plain.seconds_by_kind["recomputation"]


def test_a_ceiling_sets_attention_s_rate(both, tmp_path):
    fast = {"attention_efficiency": 1.0, "attention_backward_time": 2.0}
    _, quick = both(llama(tmp_path), 1, fast)
    _, slow = both(llama(tmp_path), 1, fast | {"most_attention_flops_per_second": 1e9})
    flops = SCORES / 2 * 2 * (WIDTH // HEADS) * (2 + 2 * 5)
    assert slow.step_seconds - quick.step_seconds == pytest.approx(flops / 1e9, rel=1e-4)


def test_the_memory_that_nanotron_adds(both, tmp_path):
    graph = llama(tmp_path, vocab_size=(vocabulary := 16 * VOCABULARY))
    constants = {"logit_copies": 3, "keeps_gathered": True, "accumulator_bytes": 4}
    plain, plan = both(graph, 2, constants, tp=2)
    logits = 3 * 4 * BATCH * SEQ * vocabulary // 2
    other_halves = (2 * LAYERS + 1) * BATCH * SEQ * WIDTH
    assert activations(plan) - activations(plain) == logits + other_halves
    assert plan.memory_bytes_by_kind["gradients"] == 3 * plain.memory_bytes_by_kind["gradients"]


def test_a_whole_layer_runs_again(both, tmp_path):
    graph = llama(tmp_path)
    plain, plan = both(graph, 2, {"reruns_whole_layers": True}, tp=2, recompute="full")

    def scatters(each):
        return sum(own["count"] for own in each.collectives if own["kind"] == "reduce_scatter")

    assert scatters(plan) - scatters(plain) == LAYERS  # after each MLP


@pytest.mark.parametrize("name", [name for name in PROFILES if not PROFILES[name].step_tokens])
def test_a_plan_is_no_slower_than_a_recipe_at_the_same_prices(name, tmp_path):
    graph = llama(tmp_path, batch=2)
    plan = sp.plan(graph, h100(2), framework=name, pp=1, gap=0)
    recipe = sp.estimate(graph, h100(2), framework=name)
    assert plan.lower_bound_seconds <= plan.step_seconds <= recipe.step_seconds
    assert plan.baselines["data parallel"]["step_seconds"] == recipe.step_seconds


@pytest.mark.parametrize("verb", ["plan", "estimate"])
def test_the_commands_save_and_show_the_framework(verb, command, tmp_path):
    words = (saved(tmp_path, LLAMA), "--cluster", "h100:1", "--output", tmp_path / "plan.json")
    status, output, _ = command(verb, *words, "--framework", "LLM_Foundry")
    assert status == 0 and "as LLM Foundry runs it" in output
    assert output == f"{sp.Plan.load(tmp_path / 'plan.json')}\n"
    request = json.loads((tmp_path / "plan.json").read_text())["private"]["request"]
    assert request["framework"] == "llm-foundry"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"framework": "nanotorn"}, "nanotorn.*nanotron"),
        ({"framework": "nanotron", "inference": True}, "describes training"),
    ],
)
def test_a_framework_that_cannot_apply_is_refused(arguments, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.estimate(chain(1), h100(1), **arguments)

"""`replan` and `sweep`, against plans that are made from nothing."""

import csv
import io

import pytest

import shardplan as sp
from tests.models import chain, h100, llama, mlps
from tests.report.drawings import Drawing

PIN = {"layers.1": [[1, 2], [2, 4]]}


def fresh_seconds(graph, cluster, **request):
    try:
        return sp.plan(graph, cluster, gap=0, **request).step_seconds
    except sp.NoPlanFitsError:
        return 0


@pytest.fixture(scope="module")
def plan():
    return sp.plan(chain(3), h100(8), gap=0)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("changes", "graph", "cluster"),
    [
        ({"pins": PIN}, chain(3), h100(8)),
        ({"memory": "40MiB"}, chain(3), h100(8)),
        ({"batch": 96}, chain(3, rows=96), h100(8)),
        ({"cluster": (other := sp.Cluster.preset("a100-40gb", 6))}, chain(3), other),
    ],
)
def test_replanning_gives_a_fresh_plan(plan, tmp_path, is_saved, changes, graph, cluster):
    if is_saved:
        plan.save(tmp_path / "plan.json")
        plan = sp.Plan.load(tmp_path / "plan.json")
    request = {key: value for key, value in changes.items() if key in ("pins", "memory")}
    again, fresh = plan.replan(**changes), sp.plan(graph, cluster, gap=0, **request)
    assert again.step_seconds == pytest.approx(fresh.step_seconds, rel=1e-9)
    assert again.lower_bound_seconds <= fresh.step_seconds
    assert again.memory_limit_bytes == fresh.memory_limit_bytes


def test_bounds_from_a_narrower_request_are_not_kept(plan):
    narrow = plan.replan(pins=PIN, memory="40MiB")
    assert narrow.step_seconds > narrow.replan(memory="70GiB").step_seconds > plan.step_seconds
    assert narrow.replan(pins={"layers.1": None}, memory="70GiB").step_seconds == plan.step_seconds


def test_a_config_is_built_again_for_another_batch(tmp_path):
    request = {"mesh": "4", "gap": 0}
    again = sp.plan(llama(tmp_path, batch=1), h100(4), **request).replan(batch=8)
    fresh = sp.plan(llama(tmp_path, batch=8), h100(4), **request)
    assert again.tokens_per_second == pytest.approx(fresh.tokens_per_second)


def test_operators_added_to_a_config_follow_the_batch(tmp_path):
    graph = llama(tmp_path, batch=4, num_hidden_layers=1)
    graph.op("ReLU", graph.tensors["model.norm"], name="probe")
    again = sp.plan(graph, h100(1), inference=True).replan(batch=6)
    assert again.tensors["probe"]["shape"][0] == 6


def test_an_estimate_takes_a_printed_pin_on_its_own_axes():
    again = sp.estimate(mlps([8192], 8), h100(4), dp=2, tp=2).replan(pins={"x": "[1,dp+tp,1]"})
    assert again.tensors["x"]["axes"] == [[], [0, 1], []]


def test_a_new_glob_replaces_the_pins_that_it_matches(plan):
    again = plan.replan(pins=PIN).replan(pins={"layers.*": [[8, 1], [1, 1]]})
    assert again.operators["layers.1"]["splits"] == [[8, 1], [1, 1]]


def test_a_given_mesh_must_suit_the_new_cluster():
    plan = sp.plan(chain(1), h100(4), mesh="2x2")
    with pytest.raises(sp.ShardplanError, match=r"not for 8 devices.*mesh='auto'"):
        plan.replan(cluster=h100(8))
    assert plan.replan(cluster=h100(8), mesh="2x4").mesh == [2, 4]


def test_a_memory_sweep_gives_fresh_plans_and_says_what_doesnt_fit():
    graph = mlps([8192] * 2, 2)
    plan = sp.plan(graph, h100(4), gap=0)
    limits = [int(plan.peak_memory_bytes * share) for share in (0.7, 0.05, 1.1, 0.85, 0.1)]
    done = []
    rows = list(plan.sweep(memory=limits, progress=lambda *both: done.append(both)))
    expected = [fresh_seconds(graph, h100(4), memory=limit) for limit in limits]
    assert [row["step_seconds"] or 0 for row in rows] == pytest.approx(expected, rel=1e-3)
    assert [row["fits"] for row in rows] == [True, False, True, True, False]
    assert rows[1]["note"].startswith("doesn't fit: needs") and done[-1] == (4, 5)


def test_scaling_has_a_row_for_each_type_and_count_with_days_and_cost():
    graph = chain(2)
    graph.tokens = 6144
    prices = {"h100": 3, "A100-80GB": 1.5}
    rows = sp.plan(graph, h100(2), gap=0).sweep(
        device=list(prices), devices=[2, 4], scale_batch=True, tokens="2T", price=prices
    )
    for row, (name, devices) in zip(rows, [(n, d) for n in prices for d in (2, 4)], strict=True):
        seconds = fresh_seconds(chain(2, 3072 * devices), sp.Cluster.preset(name, devices))
        hours = 2e12 / (3072 * devices) * seconds / 3600
        assert row["days"] == pytest.approx(hours / 24)
        assert row["cost"] == pytest.approx(hours * devices * prices[name])
    assert "Tokens/s" in (words := Drawing(rows.plot()).words) and "A100" in words


def test_the_fewest_devices_fit_and_no_fewer_do(plan):
    (row,) = plan.sweep(devices="fewest", memory="64MiB")
    fitting = [n for n in range(1, 9) if fresh_seconds(chain(3), h100(n), memory="64MiB")]
    assert row["devices"] == fitting[0] > 1


def test_the_fewest_devices_are_given_up_where_more_would_not_help():
    graph = sp.Graph()
    graph.op("Sort", graph.input("x", (1, 2**24)))
    (row,) = rows = sp.plan(graph, h100(1)).sweep(devices="fewest", memory="1MiB")
    assert not row["fits"] and row["devices"] == 16 and "Devices" in Drawing(rows.plot()).words


def test_a_request_that_rules_out_every_point_is_an_error():
    plan = sp.plan(mlps([8192], 8), h100(4), tp=4)
    assert plan.sweep(devices=[4, 6])["note"][1].startswith("ruled out: --tp 4")
    with pytest.raises(sp.ShardplanError, match="doesn't divide the 6 devices"):
        plan.sweep(devices=6)


def test_a_serving_sweep_picks_the_most_throughput_within_the_latency(tmp_path):
    def served(devices, batch):
        graph = llama(tmp_path, batch=batch, num_hidden_layers=1)
        return sp.plan(graph, h100(devices), decode=True, context=2048, gap=0)

    points = [(devices, batch) for devices in (1, 2) for batch in (2, 64, 2048)]
    plans = {point: served(*point) for point in points}
    seconds = {point: own.serving["token_seconds"] for point, own in plans.items()}
    latency = 1.01 * max(seconds[devices, 64] for devices in (1, 2))
    speeds = {(d, b): b / d / own for (d, b), own in seconds.items()}
    quick = [point for point in points if seconds[point] <= latency]
    rows = plans[2, 2].sweep(batch=[2, 64, 2048], latency=f"{latency * 1e3} MS")
    assert rows["tokens_per_second_per_device"] == pytest.approx(list(speeds.values()))
    assert points[rows["note"].index("best")] == max(quick, key=speeds.get)
    assert rows["note"].count("too slow") == len(points) - len(quick) > 0
    assert "Time per token" in Drawing(rows.plot()).words


def test_the_largest_batch_fits_and_the_next_does_not():
    plan = sp.plan(chain(2), h100(4), mesh="4", memory="200MiB", gap=0)
    (row,) = plan.sweep(batch="largest")
    fits, overflows = (
        fresh_seconds(chain(2, row["batch"] + more), h100(4), mesh="4", memory="200MiB")
        for more in (0, 4)
    )
    assert row["step_seconds"] == pytest.approx(fits) and not overflows


def test_the_command_writes_csv_and_a_plot(plan, command, tmp_path):
    plan.save(path := tmp_path / "plan.json")
    files = "--output", tmp_path / "rows.csv", "--plot", tmp_path / "rows.svg"
    status, output, _ = command("sweep", path, "--memory", "1 gib, 40MiB,1MB", "--csv", *files)
    rows = list(csv.DictReader(io.StringIO(output)))
    assert status == 0 and output == (tmp_path / "rows.csv").read_text()
    assert [row["fits"] for row in rows] == ["True", "True", "False"]
    assert float(rows[0]["step_seconds"]) == pytest.approx(plan.step_seconds)
    assert "Step time" in (tmp_path / "rows.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--memory 40", "unit"),
        ("--devices 0", "devices"),
        ("--device h10", "h100"),
        ("--batch largest --devices fewest", "drop one"),
        ("--price 2", "needs tokens"),
        ("--tokens 1T", "how many tokens"),
        ("--price cheap", "unclear"),
        ("--latency 50ms", "--decode"),
        ("--devices " + ",".join(["1"] * 1001), "past the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_exits_2(plan, command, tmp_path, words, message):
    plan.save(tmp_path / "plan.json")
    status, output, error = command("sweep", tmp_path / "plan.json", *words.split())
    assert (status, output) == (2, "") and message in error

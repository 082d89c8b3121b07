"""Limits that a device has no room for, and costs of less than a unit."""

import re
import warnings
from dataclasses import replace

import pytest

import shardplan as sp
from tests.models import chain, h100, llama
from tests.report.drawings import Drawing


def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(), [str(each.message) for each in caught]


def memory_line(plan):
    return " ".join(str(plan).partition("\nMemory")[2].partition("\nMesh")[0].split())


@pytest.mark.parametrize("price", [sp.plan, sp.estimate])
@pytest.mark.parametrize(
    ("device", "memory", "free_gib"),
    [("h100", "80GiB", 75.145), ("a100-80gb", "77GiB", 75.29), ("a100-40gb", "42G", 37.525)],
)
def test_a_limit_above_the_free_memory_says_so(price, device, memory, free_gib):
    cluster = sp.Cluster.preset(device, 1)
    plan, (warning,) = warned(lambda: price(chain(1), cluster, memory=memory))
    for text in (warning, memory_line(plan)):
        stated = re.search(r"what-if: .* has only ([\d.]+) GiB free", text)[1]
        assert float(stated) == pytest.approx(free_gib, abs=0.01)
    assert "leave out --memory" in warning
    plan, warnings = warned(lambda: price(chain(1), cluster))
    assert not warnings and "what-if" not in memory_line(plan)


def test_the_warning_starts_one_byte_above_the_free_memory():
    free = sp.plan(chain(1), h100(1)).memory_limit_bytes
    assert not warned(lambda: sp.plan(chain(1), h100(1), memory=free))[1]
    assert warned(lambda: sp.plan(chain(1), h100(1), memory=free + 1))[1]


def test_a_what_if_warns_once_and_only_of_a_new_limit_or_device():
    def count(call):
        return len(warned(call)[1])

    over, _ = warned(lambda: sp.plan(chain(1), h100(2), memory="80GiB"))
    within = sp.plan(chain(1), h100(2), memory="70GiB")
    assert count(lambda: over.replan(batch=64)) == count(lambda: over.sweep(devices=[1, 2])) == 0
    assert count(lambda: within.replan(memory="78GiB")) == 1
    assert count(lambda: within.replan(cluster=sp.Cluster.preset("a100-40gb", 2))) == 1
    assert count(lambda: within.sweep(memory="60G,78GiB,1,024.00 GiB", devices=[1, 2])) == 1
    assert count(lambda: within.sweep(device="l40s,h200", devices="fewest")) == 1


def test_a_row_that_takes_more_than_the_device_has_says_so():
    plan = sp.plan(chain(1, width=2**16), h100(1))  # 64 GiB, with Adam's state
    rows, _ = warned(lambda: plan.sweep(device="a100-40gb,h200", memory="100GiB"))
    assert rows["fits"] == [True, True]
    assert rows["note"] == ["a what-if: more memory than the device has free", None]


@pytest.fixture(scope="module")
def plan():
    graph = chain(1)
    graph.tokens = 6144
    return sp.plan(graph, h100(2))


@pytest.mark.parametrize("tokens", [1e7, 1e10, 1e13])
def test_money_and_days_keep_their_digits(plan, tokens):
    rows = plan.sweep(devices=[1, 2], tokens=tokens, price=2.5)
    hours = tokens / plan.tokens_per_second / 3600
    days, cost = (float(cell.replace(",", "")) for cell in rows.cells[1][-3:-1])
    assert days == pytest.approx(hours / 24, rel=0.05)
    assert cost == pytest.approx(hours * 2 * 2.5, rel=0.05)
    assert abs(cost - hours * 2 * 2.5) <= 0.005
    assert re.search(r"\d\.\d\d", Drawing(rows.plot("cost")).words)


def test_the_best_row_of_a_priced_sweep_gives_its_cost(tmp_path):
    plan = sp.plan(llama(tmp_path, num_hidden_layers=1), h100(1), decode=True, context="2k")
    (row,) = rows = plan.sweep(batch=8, latency="1s", tokens="100M", price=2.5)
    stated = float(re.search(r"for a cost of (\d+\.\d+)", rows.title)[1])
    assert stated == pytest.approx(1e8 / row["tokens_per_second_per_device"] / 3600 * 2.5, rel=0.05)


@pytest.mark.parametrize("name", ["A100 40GB", "Gaudi 3"])
def test_the_price_that_a_refusal_asks_for_is_taken(name):
    graph = chain(1)
    graph.tokens = 6144
    plan = sp.plan(graph, replace(h100(1), device=replace(h100(1).device, name=name)))
    with pytest.raises(sp.ShardplanError, match=f"no price is given for {name}") as refusal:
        plan.sweep(tokens="1T", price={"h100": 2})
    key, price = re.search(r"like '(.*)=(.*)'", str(refusal.value)).groups()
    (row,) = plan.sweep(tokens="1T", price={"h100": 2, key: float(price)})
    assert row["cost"] == pytest.approx(row["days"] * 24 * float(price))


def test_a_mesh_for_fewer_devices_is_offered_only_what_replan_takes(plan):
    with pytest.raises(sp.ShardplanError, match=r"such as 4 or 2x2$"):
        plan.replan(cluster=h100(4), mesh="2")
    assert plan.replan(cluster=h100(4), mesh="2x2").mesh == [2, 2]

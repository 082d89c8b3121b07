"""`shardplan calibrate` finds the constants that made its measurements, and changes no others."""

import itertools
from dataclasses import astuple, replace

import numpy as np
import pytest

from shardplan import Cluster
from shardplan.calibration.measurements import ratios
from shardplan.calibration.nccl_log import read_nccl_log
from shardplan.hardware.device import KernelFit, LinkFit
from tests.calibration.logs import KINDS, SIZES, log

GIVEN = Cluster.preset("h100", 64)
TRUE = replace(
    GIVEN,
    device=replace(GIVEN.device, fit=KernelFit(7e-6, 0.6, 0.65, 60, 200)),
    link=replace(GIVEN.link, fit=LinkFit(9e-6, 1.5e-6, 0.7, 0.6, 1.3, 0.2)),
    network=replace(GIVEN.network, fit=LinkFit(50e-6, 12e-6, 0.55, 0.8)),
)


def sweep(groups, noise=0):
    return "".join(log(TRUE, name, *group, noise=noise) for name in KINDS for group in groups)


def gemm_table():
    lines = ["hardware,m,n,k,dtype,microseconds"]
    for m, n, k in itertools.product([1, 512, 4096, 16384], [128, 1024, 8192], [128, 512, 8192]):
        arithmetic = 2 * (m + 60) * (n + 60) * (k + 200) / (989e12 * 0.6)
        traffic = 2 * (m * k + k * n + m * n) / (3350e9 * 0.65)
        lines.append(f"NVIDIA H100,{m},{n},{k},bfloat16,{7 + max(arithmetic, traffic) * 1e6:.4f}")
    return "\n".join(lines) + "\n"


@pytest.fixture
def calibrate(command, tmp_path, monkeypatch):
    """Gives the cluster that was written, the output and the errors."""
    monkeypatch.chdir(tmp_path)

    def run(text, *words, name="run.log", cluster="h100:64", status=0):
        (tmp_path / name).write_bytes(text.encode())
        words = (*words, name, "--cluster", cluster, "--output", "out.toml")
        code, output, errors = command("calibrate", *words)
        assert code == status, errors
        assert (tmp_path / "out.toml").exists() == (status == 0)
        return None if status else Cluster.load("out.toml"), output, errors

    return run


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 0.002), (0.03, 0.1)])
def test_sweeps_give_the_constants_of_both_levels(calibrate, noise, tolerance):
    found, _, errors = calibrate(sweep([(1, 2), (1, 4), (1, 8), (2, 8), (8, 1), (8, 8)], noise))
    assert astuple(found.link.fit) == pytest.approx(astuple(TRUE.link.fit), rel=tolerance)
    assert astuple(found.network.fit) == pytest.approx(astuple(TRUE.network.fit), rel=tolerance)
    assert replace(found, link=GIVEN.link, network=GIVEN.network) == GIVEN and not errors


def test_products_give_the_constants_of_kernels(calibrate):
    found, output, _ = calibrate(gemm_table(), "--gemm", name="gemm.csv")
    assert astuple(found.device.fit) == pytest.approx(astuple(TRUE.device.fit), rel=0.002)
    assert replace(found, device=GIVEN.device) == GIVEN
    assert "-> 0.0%" in output


def test_large_buffers_give_only_the_efficiency(calibrate):
    found, output, _ = calibrate(log(TRUE, "all_gather", 2, 1, sizes=SIZES[-3:]))
    assert found.network.fit.efficiency == pytest.approx(0.55, rel=0.03)
    assert replace(found.network.fit, efficiency=1.0) == GIVEN.network.fit
    assert found.link == GIVEN.link
    assert "don't determine them: network.launch, network.hop and network.ramp" in output


def test_one_group_size_scales_launch_and_hop_together(calibrate):
    fit = calibrate(log(TRUE, "all_reduce", 4, 1))[0].network.fit
    assert fit.launch_seconds + 4 * fit.hop_seconds == pytest.approx(50e-6 + 4 * 12e-6, rel=0.01)
    assert fit.launch_seconds / fit.hop_seconds == pytest.approx(30 / 4, rel=0.01)


def test_quick_all_reduces_alone_leave_gathers_as_they_were(calibrate):
    adding = replace(GIVEN.link, fit=replace(GIVEN.link.fit, all_reduce_gain=1.5))
    found, _, _ = calibrate(log(replace(GIVEN, link=adding), "all_reduce", 1, 8))
    assert astuple(found.link.fit) == pytest.approx(astuple(adding.fit), rel=0.002)


def test_a_network_far_slower_than_stated_is_found_behind_the_links(calibrate):
    found, _, _ = calibrate(sweep([(2, 8), (8, 8)]), "--network", "800Gb/s")
    assert found.network.bytes_per_second == 100e9
    assert found.network.fit.efficiency == pytest.approx(0.55 / 2, rel=0.02)


def test_a_network_quicker_than_stated_gets_a_warning(calibrate):
    found, _, errors = calibrate(sweep([(8, 1)]), "--network", "100Gb/s")
    assert found.network.fit.efficiency == 1
    assert "network.efficiency stopped at its limit of 1" in errors


def test_one_stalled_row_does_not_steer_the_fit(calibrate):
    lines = log(TRUE, "all_gather", 8, 1).splitlines()
    cells = lines[-4].split()
    lines[-4] = " ".join([*cells[:5], str(float(cells[5]) * 20), *cells[6:]])
    assert calibrate("\n".join(lines))[0].network.fit.efficiency == pytest.approx(0.55, rel=0.03)


def test_the_errors_printed_are_those_of_the_file_and_are_in_it(calibrate, tmp_path):
    found, output, _ = calibrate(sweep([(16, 1)], noise=0.05), name="a\nb = 1.log")
    runs = read_nccl_log("a\nb = 1.log", GIVEN)
    before, after = (np.mean(abs(ratios(runs, each) - 1)) for each in (GIVEN, found))
    (line,) = (line for line in output.splitlines() if line.startswith("collectives across"))
    assert f"{before:.1%} -> {after:.1%}" in line and after < 0.05 < before
    assert f"\n# {line}\n" in (tmp_path / "out.toml").read_text()


def test_a_cluster_file_keeps_its_own_figures(calibrate, tmp_path):
    (tmp_path / "mine.toml").write_text(
        'preset = "mi300x"\ndevices = 24\nper_node = 4\n[device]\nname = "a \\"b\\"\\n\\u007f"\n'
        'memory = "100 GB"\nreserve = "1.5 GiB"\n[link]\nbandwidth = "123.4 GB/s"\n'
    )
    given = Cluster.load("mine.toml")
    found, _, _ = calibrate(sweep([(4, 1)]), cluster="mine.toml")
    assert found != given == replace(found, network=replace(found.network, fit=given.network.fit))


@pytest.mark.parametrize(("name", "cluster"), [("old", "a100-40gb:16"), ("un", "h100:8")])
def test_half_of_a_published_log_predicts_the_other_half(calibrate, data, name, cluster):
    path = next((data / "nccl-logs").glob(f"{name}*.log"))
    lines = path.read_text().splitlines()
    rows = [line for line in lines if " float " in line]
    found, _, _ = calibrate("\n".join(x for x in lines if x not in rows[1::2]), cluster=cluster)
    given = Cluster.preset(cluster.partition(":")[0], 16)
    runs = read_nccl_log(path, given)
    before, after = (np.median(abs(ratios(runs, each)[1::2] - 1)) for each in (given, found))
    assert after < before / 2


TABLE = gemm_table()
SAME_TABLES = {
    "byte order mark and CRLF": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "capitals and spaces": TABLE.upper().replace(",", " , "),
    "semicolons under a title": "Monday's run\n\n" + TABLE.replace(",", ";") + ";;;\n",
    "semicolons and decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "another device's rows": TABLE + "NVIDIA A100-SXM4-80GB,512,512,512,bfloat16,900\n",
}


@pytest.mark.parametrize("form", SAME_TABLES)
def test_the_way_a_table_is_saved_does_not_matter(calibrate, form):
    found, output, errors = calibrate(SAME_TABLES[form], "--gemm", name="gemm.csv")
    assert (found, output, errors) == calibrate(TABLE, "--gemm", name="gemm.csv")


BAD_TABLES = {
    "no rows; expected a CSV with the columns m, n, k, microseconds": "m,n,k,ms\n1,1,1,1",
    "line 2: microseconds is '0'": "m,n,k,microseconds\n1,1,1,0",
    "line 2: microseconds is '1,5,0'": "m;n;k;microseconds\n1;1;1;1,5,0",
    "line 3: k is ''": "m,n,k,microseconds\n1,1,1,1\n1,1",
    "line 2: m is '4.096'": "m,n,k,microseconds\n4.096,1,1,1",
    "line 2 has 5 cells under 4 columns": "m,n,k,microseconds\n4,096,1,1,1",
    "two columns are named m": "m,n,k,microseconds,M\n1,1,1,1,1",
    "line 2: unknown dtype 'bf17'": TABLE.replace("bfloat16", "bf17"),
    "its hardware is 'A100', 'B200'": "hardware,m,n,k,microseconds\nA100,1,1,1,1\nB200,1,1,1,1",
    "more rows than the limit of 100,000": "m,n,k,microseconds" + "\n1,1,1,1" * 100_001,
}


@pytest.mark.parametrize("message", BAD_TABLES)
def test_a_bad_table_is_named_with_what_is_wrong(calibrate, message):
    _, output, errors = calibrate(BAD_TABLES[message], "--gemm", name="gemm.csv", status=2)
    assert f"error: gemm.csv: {message}" in errors and not output


def test_the_output_never_replaces_a_measurement(command, tmp_path):
    (path := tmp_path / "run.log").write_text(text := sweep([(2, 1)]))
    code, _, errors = command("calibrate", path, "--cluster", "h100:8", "--output", path)
    assert (code, path.read_text()) == (2, text) and "would replace an input" in errors

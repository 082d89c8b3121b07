"""The TOML description of a cluster, as editors save it and as people get it wrong."""

import codecs
import re

import pytest

from shardplan import Cluster, ShardplanError
from shardplan.hardware.cluster_writer import write_cluster_file
from shardplan.hardware.presets import PRESETS

PRESET = 'preset = "h100"\ndevices = 16\n'
CUSTOM = """\
devices = 12
per_node = 4

[device]
name = "Gaudi"  # any text
flops = "400 TFLOP/s"
memory = "96 GiB"
reserve = "2 GiB"
memory_bandwidth = "2.4 TB/s"
compute_efficiency = 0.6
memory_efficiency = 0.7
launch = "8us"

[link]
bandwidth = "200 GB/s"
topology = "full_mesh"
efficiency = 0.75
hop = "2us"

[network]
bandwidth = "100 Gb/s"
launch = "1ms"
"""


@pytest.fixture
def load(tmp_path):
    def written_and_loaded(content, **adjustments):
        path = tmp_path / "cluster.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Cluster.load(path, **adjustments)

    return written_and_loaded


def test_every_figure_of_a_file_reaches_the_cluster(load):
    cluster = load(CUSTOM)
    device, link, network = cluster.device, cluster.link, cluster.network
    assert (cluster.devices, cluster.per_node, device.name) == (12, 4, "Gaudi")
    assert (device.memory_bytes, device.reserve_bytes) == (96 * 2**30, 2 * 2**30)
    assert (device.flops_per_second, device.memory_bytes_per_second) == (400e12, 2.4e12)
    assert (device.fit.compute_efficiency, device.fit.memory_efficiency) == (0.6, 0.7)
    assert (link.bytes_per_second, link.topology, link.fit.efficiency) == (200e9, "full_mesh", 0.75)
    assert network.bytes_per_second == 12.5e9
    times = [device.fit.launch_seconds, link.fit.hop_seconds, network.fit.launch_seconds]
    assert times == pytest.approx([8e-6, 2e-6, 1e-3])


@pytest.mark.parametrize("name", ["h100", "l40s", "tpu-v5e"])
def test_a_file_that_only_names_a_preset_is_that_preset(load, name):
    assert load(PRESET.replace("h100", name)) == Cluster.preset(name, 16)


def test_a_file_adjusts_its_preset_and_arguments_adjust_the_file(load):
    text = PRESET + 'per_node = 4\n[network]\nbandwidth = "100Gb/s"\n'
    assert load(text) == Cluster.preset("h100", 16, per_node=4, network="100Gb/s")
    adjustments = {"per_node": 2, "network": "25GB/s"}
    assert load(text, **adjustments) == Cluster.preset("h100", 16, **adjustments)


def test_one_device_needs_no_links(load):
    text = CUSTOM[: CUSTOM.index("[link]")].replace("devices = 12", "devices = 1")
    assert repr(load(text)) == "1 x Gaudi"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(codecs.BOM_UTF8 + CUSTOM.encode(), id="byte order mark"),
        pytest.param(CUSTOM.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(re.sub(r"(?m)^\S+|full_mesh", lambda m: m[0].upper(), CUSTOM), id="capitals"),
        pytest.param(CUSTOM.replace("per_node", "per-node"), id="hyphens"),
        pytest.param(CUSTOM.replace("= 12", '= "12"'), id="a count in quotes"),
        pytest.param(CUSTOM.replace("0.75", '"0.75"'), id="a share in quotes"),
        pytest.param(
            CUSTOM.replace("100 Gb/s", "100G").replace("96 GiB", "96Gi"), id="short units"
        ),
    ],
)
def test_the_way_a_file_is_written_does_not_matter(load, content):
    assert load(content) == load(CUSTOM)


BAD_FILES = {
    "devices is missing; add it": "",
    "cut short or has a syntax error": CUSTOM[: CUSTOM.index("TFLOP")],
    "not UTF-8 text; save it as UTF-8": CUSTOM.encode("utf-16"),
    "nested too deeply": "devices = " + "[" * 5000,
    "unknown key 'devcies'; did you mean devices": "devcies = 8",
    "unknown key 'bandwith'; did you mean bandwidth": PRESET + '[link]\nbandwith = "1GB/s"',
    "devices is given twice": PRESET + "Devices = 8",
    "unknown device 'h10'; did you mean h100": PRESET.replace("h100", "h10"),
    "the device count is 0": PRESET.replace("16", "0"),
    "devices: expected int, got str": PRESET.replace("16", '"many"'),
    "devices per node is -1": PRESET + "per_node = -1",
    "missing device.flops, device.memory, device.memory_bandwidth, link.bandwidth;": "devices = 8",
    "missing network.bandwidth; add": CUSTOM[: CUSTOM.index("[network]")],
    "device.memory '96' has no unit": CUSTOM.replace('"96 GiB"', "96"),
    "device.flops is 0 TFLOP/s": CUSTOM.replace("400 T", "0 T"),
    "device.reserve 96 GiB leaves nothing of 96.00 GiB": CUSTOM.replace("2 GiB", "96 GiB"),
    "link.efficiency: expected float <= 1.0": CUSTOM.replace("0.75", "75"),
    "network.bandwidth '100 gb/s' could be bits or bytes": CUSTOM.replace("Gb/s", "gb/s"),
    "unknown topology 'ring'; choose from switch, full_mesh": CUSTOM.replace("full_mesh", "ring"),
    "link.bandwidth '200G' could be bits or bytes": CUSTOM.replace("200 GB/s", "200G"),
    "link.wraparound is for a torus, not a switch": PRESET + '[link]\nwraparound = "never"',
    "network.topology can only be switch": CUSTOM + 'topology = "torus_2d"',
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_with_what_is_wrong(load, message):
    with pytest.raises(ShardplanError, match=rf"cluster\.toml: .*{re.escape(message)}"):
        load(BAD_FILES[message])


def test_a_misplaced_key_works_where_the_refusal_says(load):
    memory, heading, preset = 'memory = "96 GiB"\n', "[device]\n", 'preset = "l40s"\n'
    with pytest.raises(ShardplanError, match=r"memory is in the wrong table.*under \[device\]"):
        load(PRESET + memory)
    assert load(PRESET + heading + memory).device.memory_bytes == 96 * 2**30
    with pytest.raises(ShardplanError, match=r"preset .* move it to the top of the file"):
        load("devices = 8\n" + heading + preset)
    assert load(preset + "devices = 8\n" + heading) == Cluster.preset("l40s", 8)


def test_the_line_that_an_incomplete_file_is_offered_completes_it(load):
    text = 'devices = 8\n[device]\nmemory = "96 GiB"\n'
    with pytest.raises(ShardplanError) as refusal:
        load(text)
    line = str(refusal.value).partition("a first line ")[2]
    assert load(f"{line}\n{text}").device.flops_per_second == 989e12


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ShardplanError, match=r"absent\.toml: No such file"):
        Cluster.load(tmp_path / "absent.toml")


@pytest.mark.parametrize("name", PRESETS)
def test_a_written_cluster_is_read_back_exactly(tmp_path, name):
    cluster = Cluster.preset(name, 24, per_node=4, network="37.5Gb/s")
    write_cluster_file(tmp_path / "cluster.toml", cluster, "two lines\ndevices = 1")
    assert Cluster.load(tmp_path / "cluster.toml") == cluster

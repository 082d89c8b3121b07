"""Devices and clusters as people and drivers name them."""

import re

import pytest

from shardplan import Cluster, ShardplanError
from shardplan.calibration.measurements import is_another_device
from shardplan.hardware.presets import PRESETS

NAMES = {
    "h100": ["NVIDIA H100 80GB HBM3", "h100-sxm", "H100 SXM5 80G", "h100-80gb"],
    "a100-40gb": ["NVIDIA A100-SXM4-40GB", "A100 40G"],
    "a100-80gb": ["NVIDIA A100-SXM4-80GB", "a100", "A100-SXM"],
    "h200": ["NVIDIA H200", "H200 SXM 141GB"],
    "b200": ["NVIDIA B200"],
    "b300": ["NVIDIA B300 SXM6 AC"],
    "gb200": ["NVIDIA GB200"],
    "gb300": ["NVIDIA GB300"],
    "h800": ["NVIDIA H800", "H800 SXM"],
    "h20": ["NVIDIA H20", "H20 96GB"],
    "h100-pcie": ["NVIDIA H100 PCIe", "H100 80GB PCIe", "H100-PCIE-80GB"],
    "rtx-pro-6000": ["NVIDIA RTX PRO 6000 Blackwell Server Edition"],
    "l4": ["NVIDIA L4", "nvidia-l4"],
    "a10g": ["NVIDIA A10G"],
    "rtx3090": ["NVIDIA GeForce RTX 3090", "3090"],
    "rtx5090": ["NVIDIA GeForce RTX 5090", "5090"],
    "mi325x": ["AMD Instinct MI325X"],
    "mi355x": ["AMD Instinct MI355X"],
    "tpu-v7": ["TPU7x", "v7x", "Ironwood"],
    "trainium2": ["trn2", "AWS Trainium 2"],
    "l40s": ["NVIDIA L40S"],
    "rtx4090": ["NVIDIA GeForce RTX 4090", "4090"],
    "mi300x": ["AMD Instinct MI300X", "AMD Instinct MI300X OAM"],
    "tpu-v5e": ["TPU v5 lite", "v5litepod"],
    "tpu-v6e": ["TPU v6 lite", "Trillium"],
    "ascend-910b": ["Ascend910B", "910b"],
}


@pytest.mark.parametrize("key", PRESETS)
def test_every_name_of_a_device_goes_with_every_way_to_give_a_count(key):
    preset = PRESETS[key]
    expected = Cluster(preset.device, 16, preset.per_node, preset.link, preset.network, preset.host)
    for name in [key, preset.device.name, *NAMES.get(key, [])]:
        assert Cluster.preset(name, 16) == expected, name
        for form in ("{}:16", "16x{}", "16 x {}", "16X {}", "16 {}", "{}x16", "{} * 16"):
            assert Cluster.preset(form.format(name)) == expected, form.format(name)


def test_two_counts_are_the_nodes_and_the_devices_in_each():
    assert Cluster.preset("2x8xH100") == Cluster.preset("h100", 16)
    assert Cluster.preset("3 x 4 x 4090") == Cluster.preset("rtx4090", 12, per_node=4)
    assert Cluster.preset("h100:2x4") == Cluster.preset("h100", 8, per_node=4)


def test_a_count_may_have_a_comma_or_a_k():
    assert {Cluster.preset(each).devices for each in ("h100:1,024", "1k x h100")} == {1024}


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA H800 PCIe",
        "NVIDIA H20-3e",
        "GB200 NVL4",
        "NVIDIA GeForce RTX 3090 Ti",
        "NVIDIA GeForce RTX 5090 D",
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
        "NVIDIA H100 NVL",
        "NVIDIA H200 NVL",
        "NVIDIA A100 80GB PCIe",
        "NVIDIA A100-PCIE-40GB",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "h100-96gb",
    ],
)
def test_another_part_with_a_presets_chip_is_refused_with_a_file_that_works(tmp_path, name):
    with pytest.raises(ShardplanError, match="has no preset, and is not the part") as refusal:
        Cluster.preset(f"8x{name}")
    line = re.search(r'preset = "\S+"', str(refusal.value))[0]
    (tmp_path / "own.toml").write_text(f'{line}\ndevices = 8\n[device]\nmemory = "94 GB"')
    assert Cluster.load(tmp_path / "own.toml").device.memory_bytes == 94e9


@pytest.mark.parametrize(
    "name",
    [
        *("NVIDIA GH200 480GB", "NVIDIA L40", "L40 48GB", "NVIDIA A10", "A10 24GB", "MI350X"),
        *("NVIDIA GeForce RTX 4080", "NVIDIA RTX 6000 Ada Generation", "TPU v5", "v3-8", "trn1"),
    ],
)
def test_a_near_name_is_no_preset(name):
    with pytest.raises(ShardplanError, match=f"unknown device '{name}'"):
        Cluster.preset(name, 8)


@pytest.mark.parametrize("name", ["NVIDIA A100-SXM4-40GB", "a100-40gb:", "a100-40gb:many"])
def test_a_cluster_with_no_count_is_offered_one_that_works(name):
    with pytest.raises(ShardplanError, match="device count; write it like") as refusal:
        Cluster.preset(name)
    assert Cluster.preset(str(refusal.value).split()[-1]) == Cluster.preset("a100-40gb", 8)


def test_a_count_of_nvl72_could_be_gpus_or_racks():
    assert Cluster.preset("GB200 NVL72", 64) == Cluster.preset("gb200:64")
    assert Cluster.preset("GB300-NVL72:144") == Cluster.preset("gb300:144")
    with pytest.raises(ShardplanError, match="GPUs or racks of 72; write gb200:2 or gb200:144"):
        Cluster.preset("2x GB200 NVL72")


def test_the_two_h100_presets_are_not_the_same_part():
    names, cluster = ["NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3"], Cluster.preset("h100-pcie:8")
    assert [is_another_device(name, cluster) for name in names] == [False, True]


def test_two_counts_of_tpus_could_be_a_shape_or_slices():
    with pytest.raises(ShardplanError, match=r"write tpu-v5e:32, .* add --per-node 8"):
        Cluster.preset("v5e:4x8")
    assert "4 nodes of 8" in repr(Cluster.preset("tpu-v5e:32", per_node=8))


@pytest.mark.parametrize(
    ("name", "key", "chips"),
    [
        ("v5e-8", "tpu-v5e", 8),
        ("tpu-v5e-8", "tpu-v5e", 8),
        ("v5litepod-16", "tpu-v5e", 16),
        ("v6e-256", "tpu-v6e", 256),
        ("v6e-1", "tpu-v6e", 1),
        ("v4-8", "tpu-v4", 2 * 2 * 1),
        ("TPU v4-128", "tpu-v4", 4 * 4 * 4),
        ("v5p-8", "tpu-v5p", 2 * 2 * 1),
        ("v5p-12288", "tpu-v5p", 16 * 16 * 24),
        ("tpu7x-8", "tpu-v7", 2 * 2 * 1),
        ("tpu7x-128", "tpu-v7", 4 * 4 * 4),
    ],
)
def test_a_cloud_tpu_type_has_the_chips_of_its_slice(name, key, chips):
    assert Cluster.preset(name) == Cluster.preset(key, chips)


def test_half_a_chip_is_refused_with_a_name_that_works():
    with pytest.raises(ShardplanError, match="'v5p-1' counts TensorCores") as refusal:
        Cluster.preset("v5p-1")
    assert Cluster.preset(str(refusal.value).split()[-1]) == Cluster.preset("tpu-v5p", 1)


@pytest.mark.parametrize("name", ["2 x v4-32", "v4-32:2"])
def test_a_slice_is_not_taken_for_one_device(name):
    with pytest.raises(ShardplanError, match=r"16 chips.* device tpu-v4 .* --per-node 16"):
        Cluster.preset(name)
    assert "2 nodes of 16" in repr(Cluster.preset("tpu-v4:32", per_node=16))


def test_a_count_that_is_given_twice_must_agree():
    assert Cluster.preset("8xH100", 8) == Cluster.preset("h100", 8)
    with pytest.raises(ShardplanError, match="the device count is 4, but '8xH100' makes it 8"):
        Cluster.preset("8xH100", 4)
    with pytest.raises(ShardplanError, match="per node is 4, but '2x8xH100' makes it 8"):
        Cluster.preset("2x8xH100", per_node=4)

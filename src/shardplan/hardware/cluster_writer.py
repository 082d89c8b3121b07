"""A cluster as a TOML file."""

import msgspec

from shardplan import files, units
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.cluster_file import DeviceTable, HostTable, LinkTable
from shardplan.hardware.device import Device, Host, Link


def write_cluster_file(path: files.PathLike, cluster: Cluster, comment: str) -> None:
    """Every figure is written, so the file means the same after a preset changes."""
    lines = [f"# {line}".rstrip() for line in comment.splitlines()]
    lines += ["", f"devices = {cluster.devices}", f"per_node = {cluster.per_node}"]
    link, network = cluster.link, cluster.network
    tables = {
        "device": _device_table(cluster.device),
        "link": _link_table(link, f"{link.bytes_per_second / 1e9:.15g} GB/s"),
        "network": _link_table(network, f"{network.bytes_per_second * 8 / 1e9:.15g} Gb/s"),
        "host": _host_table(cluster.host, cluster.in_a_node),
    }
    for name, table in tables.items():
        lines += ["", f"[{name}]"]
        figures = msgspec.to_builtins(table).items()
        lines += [f"{key} = {_toml(value)}" for key, value in figures if value is not None]
    files.write(path, "\n".join([*lines, ""]).encode())


def _toml(value: object) -> str:
    """A JSON scalar is a TOML one, except that TOML wants DEL escaped."""
    return msgspec.json.encode(value).decode().replace("\x7f", "\\u007f")


def _size(size_bytes: int) -> str:
    return f"{size_bytes} B" if size_bytes % units.GIB else f"{size_bytes // units.GIB} GiB"


def _device_table(device: Device) -> DeviceTable:
    return DeviceTable(
        name=device.name,
        flops=f"{device.flops_per_second / 1e12:.15g} TFLOP/s",
        fp8_gain=device.fp8_gain,
        float32_share=device.float32_share,
        fp4_gain=device.fp4_gain,
        exposed_share=device.exposed_share,
        power=f"{device.watts:.15g} W",
        memory=_size(device.memory_bytes),
        reserve=_size(device.reserve_bytes),
        memory_bandwidth=f"{device.memory_bytes_per_second / 1e9:.15g} GB/s",
        compute_efficiency=device.fit.compute_efficiency,
        memory_efficiency=device.fit.memory_efficiency,
        launch=f"{device.fit.launch_seconds * 1e6:.15g} us",
        edge=device.fit.edge_elements,
        depth=device.fit.depth_elements,
        approximate=device.approximate,
    )


def _host_table(host: Host, devices: int) -> HostTable:
    return HostTable(
        memory=_size(host.memory_bytes * devices),
        bandwidth=f"{host.link_bytes_per_second / 1e9:.15g} GB/s",
        memory_bandwidth=f"{host.memory_bytes_per_second * devices / 1e9:.15g} GB/s",
    )


def _link_table(link: Link, bandwidth: str) -> LinkTable:
    return LinkTable(
        name=link.name,
        bandwidth=bandwidth,
        topology=link.topology,
        wraparound=link.wraparound if link.topology.startswith("torus") else None,
        efficiency=link.fit.efficiency,
        launch=f"{link.fit.launch_seconds * 1e6:.15g} us",
        hop=f"{link.fit.hop_seconds * 1e6:.15g} us",
        ramp=link.fit.ramp,
        all_reduce_gain=link.fit.all_reduce_gain,
        own_share=link.fit.own_share,
    )

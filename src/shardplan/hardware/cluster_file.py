"""The TOML description of a cluster."""

import tomllib
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, TypeVar, get_args

import msgspec

from shardplan import files, units
from shardplan.counts import read_count
from shardplan.errors import ShardplanError, either, unknown
from shardplan.hardware.device import Device, Host, KernelFit, Link, LinkFit, Topology, Wraparound
from shardplan.hardware.makers import usual_per_node
from shardplan.hardware.names import find_preset
from shardplan.hardware.presets import PRESETS, RESERVE_SHARE

T = TypeVar("T")
_Figures = TypeVar("_Figures", Device, Host, KernelFit, LinkFit)
# A bare number is let through here so that the unit's parser can say what is missing.
_Quantity = str | float | None
_Share = Annotated[float, msgspec.Meta(gt=0, le=1)] | None
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None


class DeviceTable(msgspec.Struct):
    name: str | None = None
    flops: _Quantity = None
    fp8_gain: Annotated[float, msgspec.Meta(ge=1, le=16)] | None = None
    fp4_gain: Annotated[float, msgspec.Meta(ge=0, le=32)] | None = None
    float32_share: _Share = None
    exposed_share: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    power: _Quantity = None
    memory: _Quantity = None
    reserve: _Quantity = None
    memory_bandwidth: _Quantity = None
    compute_efficiency: _Share = None
    memory_efficiency: _Share = None
    launch: _Quantity = None
    edge: _Amount = None
    depth: _Amount = None
    approximate: bool | None = None


class LinkTable(msgspec.Struct):
    name: str | None = None
    bandwidth: _Quantity = None
    topology: Topology | None = None
    wraparound: Wraparound | None = None
    efficiency: _Share = None
    launch: _Quantity = None
    hop: _Quantity = None
    ramp: _Amount = None
    all_reduce_gain: Annotated[float, msgspec.Meta(ge=1, le=2)] | None = None
    own_share: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None


class HostTable(msgspec.Struct):
    memory: _Quantity = None
    bandwidth: _Quantity = None
    memory_bandwidth: _Quantity = None


class _ClusterFile(msgspec.Struct):
    devices: int
    preset: str | None = None
    per_node: int | None = None
    device: DeviceTable = msgspec.field(default_factory=DeviceTable)
    link: LinkTable = msgspec.field(default_factory=LinkTable)
    network: LinkTable = msgspec.field(default_factory=LinkTable)
    host: HostTable = msgspec.field(default_factory=HostTable)


_TABLES: dict[str, type[msgspec.Struct]] = {
    "device": DeviceTable,
    "link": LinkTable,
    "network": LinkTable,
    "host": HostTable,
}
_CHOICES = {"topology": get_args(Topology), "wraparound": get_args(Wraparound)}


def read_cluster_file(path: files.PathLike, make: Callable[..., T]) -> T:
    """Read a cluster. What the file leaves out is its preset's; with none, the fits are H100's."""
    content = files.read(path, tomllib.loads)
    with files.naming(path):
        return cluster_from(content, make)


def cluster_from(content: dict[str, Any], make: Callable[..., T]) -> T:
    """The cluster that a file's tables describe."""
    file = msgspec.convert(_with_known_keys(content, _ClusterFile), _ClusterFile, strict=False)
    base = PRESETS["h100"] if file.preset is None else find_preset(file.preset)
    usual = usual_per_node(base.device, base.per_node, file.devices)
    per_node = usual if file.per_node is None else file.per_node
    if file.preset is None:
        _check_complete(file, per_node)
        base = replace(
            base,
            device=replace(base.device, name="custom device", fp8_gain=1.0),
            link=replace(base.link, name="link"),
        )
    link = _link(base.link, file.link, "link")
    network = _link(base.network, file.network, "network")
    if network.topology != "switch":
        raise ShardplanError("network.topology can only be switch; set link.topology instead")
    for key, table, level in (("link", file.link, link), ("network", file.network, network)):
        if table.wraparound and not level.topology.startswith("torus"):
            raise ShardplanError(
                f"{key}.wraparound is for a torus, not a {level.topology}; remove it"
            )
    host = _host(base.host, file.host, max(1, min(file.devices, per_node)))
    return make(_device(base.device, file.device), file.devices, per_node, link, network, host)


def _with_known_keys(table: dict[str, Any], form: type[msgspec.Struct]) -> dict[str, Any]:
    """The table with its keys and its named choices in lower case, and its counts as numbers."""
    cleaned = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in form.__struct_fields__:
            raise _misplaced(key) or unknown("key", written, form.__struct_fields__)
        if key in cleaned:
            raise ShardplanError(f"{key} is given twice; remove one")
        if key in _TABLES and isinstance(value, dict):
            value = _with_known_keys(value, _TABLES[key])
        if key in _CHOICES and (value := str(value).lower()) not in _CHOICES[key]:
            raise unknown(key, value, _CHOICES[key])
        if key in ("devices", "per_node"):
            value = read_count(value) or value
        cleaned[key] = value
    return cleaned


def _misplaced(key: str) -> ShardplanError | None:
    """The error for a key of another table. In TOML, a key belongs to the heading above it."""
    if key in _ClusterFile.__struct_fields__:
        return ShardplanError(f"{key} is under a table's heading; move it to the top of the file")
    if homes := [f"[{name}]" for name, form in _TABLES.items() if key in form.__struct_fields__]:
        return ShardplanError(f"{key} is in the wrong table; move it under {either(homes)}")
    return None


def _check_complete(file: _ClusterFile, per_node: int) -> None:
    needed = {
        "device.flops": file.device.flops,
        "device.memory": file.device.memory,
        "device.memory_bandwidth": file.device.memory_bandwidth,
    }
    if min(file.devices, per_node) > 1:
        needed["link.bandwidth"] = file.link.bandwidth
    if file.devices > per_node:
        needed["network.bandwidth"] = file.network.bandwidth
    if missing := [key for key, value in needed.items() if value is None]:
        raise ShardplanError(
            f'missing {", ".join(missing)}; add them, or a first line preset = "h100"'
        )


def _figure(
    parse: Callable[[str, str], float], text: _Quantity, key: str, least: float = 0
) -> float | None:
    if text is None:
        return None
    value = parse(text if isinstance(text, str) else f"{text:g}", key)
    if value < least:
        raise ShardplanError(f"{key} is {text}; it must be more than that")
    return float(f"{value:.15g}")  # 4.52us is 4.52e-06, with no error from the unit's scale


def _overridden(base: _Figures, **values: Any) -> _Figures:
    """Replace the fields whose new values are not None."""
    return replace(base, **{name: value for name, value in values.items() if value is not None})


def _device(base: Device, table: DeviceTable) -> Device:
    memory = _figure(units.parse_bytes, table.memory, "device.memory", 1) or base.memory_bytes
    if (reserve := _figure(units.parse_bytes, table.reserve, "device.reserve")) is None:
        reserve = memory * RESERVE_SHARE
    if reserve >= memory:
        raise ShardplanError(
            f"device.reserve {table.reserve} leaves nothing of {units.show_bytes(memory)}; lower it"
        )
    fit = _overridden(
        base.fit,
        launch_seconds=_figure(units.parse_seconds, table.launch, "device.launch"),
        compute_efficiency=table.compute_efficiency,
        memory_efficiency=table.memory_efficiency,
        edge_elements=table.edge,
        depth_elements=table.depth,
    )
    if table.flops or table.compute_efficiency:  # the preset's power must not undo a stated rate
        base = replace(base, watts=0.0)
    rate = units.parse_bytes_per_second
    return _overridden(
        base,
        name=table.name or base.name,
        flops_per_second=_figure(units.parse_flops, table.flops, "device.flops", 1),
        memory_bytes=round(memory),
        reserve_bytes=round(reserve),
        memory_bytes_per_second=_figure(rate, table.memory_bandwidth, "device.memory_bandwidth", 1),
        fit=fit,
        approximate=table.approximate,
        fp8_gain=table.fp8_gain,
        float32_share=table.float32_share,
        fp4_gain=table.fp4_gain,
        exposed_share=table.exposed_share,
        watts=_figure(units.parse_watts, table.power, "device.power"),
    )


def _host(base: Host, table: HostTable, devices: int) -> Host:
    """A file has a node's memory and its rate, which so many devices share."""
    rate = units.parse_bytes_per_second
    memory = _figure(units.parse_bytes, table.memory, "host.memory", devices)
    memory_rate = _figure(rate, table.memory_bandwidth, "host.memory_bandwidth", 1)
    return _overridden(
        base,
        memory_bytes=memory and round(memory / devices),
        link_bytes_per_second=_figure(rate, table.bandwidth, "host.bandwidth", 1),
        memory_bytes_per_second=memory_rate and memory_rate / devices,
    )


def _link(base: Link, table: LinkTable, key: str) -> Link:
    rate = units.parse_network_rate if key == "network" else units.parse_bytes_per_second
    fit = _overridden(
        base.fit,
        launch_seconds=_figure(units.parse_seconds, table.launch, f"{key}.launch"),
        hop_seconds=_figure(units.parse_seconds, table.hop, f"{key}.hop"),
        efficiency=table.efficiency,
        ramp=table.ramp,
        all_reduce_gain=table.all_reduce_gain,
        own_share=table.own_share,
    )
    bandwidth = _figure(rate, table.bandwidth, f"{key}.bandwidth", 1) or base.bytes_per_second
    topology, wraparound = table.topology or base.topology, table.wraparound or base.wraparound
    return Link(table.name or base.name, bandwidth, fit, topology, wraparound)

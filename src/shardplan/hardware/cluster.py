"""Some number of one kind of device, in nodes joined by a network."""

from dataclasses import dataclass, field, replace

from shardplan.counts import read_count
from shardplan.errors import ShardplanError
from shardplan.files import PathLike
from shardplan.hardware.cluster_file import read_cluster_file
from shardplan.hardware.device import Device, Host, Link
from shardplan.hardware.makers import usual_per_node
from shardplan.hardware.names import parse_cluster_name
from shardplan.hardware.presets import PRESETS
from shardplan.hardware.torus import torus_dimensions, wrapped_sides
from shardplan.render.html import stacked
from shardplan.render.tables import Page
from shardplan.units import parse_network_rate, show_bytes

MAX_DEVICES = 262_144
_COUNTS = {"devices": "the device count", "per_node": "devices per node"}


@dataclass(frozen=True, repr=False)
class Cluster:
    """The hardware to plan for. Make one with `Cluster.preset` or `Cluster.load`."""

    device: Device
    devices: int
    per_node: int
    link: Link
    network: Link
    host: Host = field(default_factory=Host)

    def __post_init__(self) -> None:
        for count in _COUNTS:
            object.__setattr__(self, count, _checked_count(count, getattr(self, count)))
        if self.network.bytes_per_second <= 0:
            raise ShardplanError("the network's bandwidth is 0; give a rate such as 400Gb/s")

    @property
    def in_a_node(self) -> int:
        """How many of its devices one node has."""
        return min(self.devices, self.per_node)

    @classmethod
    def preset(
        cls,
        name: str,
        devices: int | str | None = None,
        *,
        per_node: int | str | None = None,
        network: str | None = None,
    ) -> "Cluster":
        """A built-in device, such as `h100`. The name may hold the count, as `8xH100` does.

        `network` is a rate per device, such as `400Gb/s`.
        """
        named = parse_cluster_name(name)
        preset = PRESETS[named.preset]
        if (count := _agreed(name, "devices", named.devices, devices)) is None:
            raise ShardplanError(
                f"cluster {name!r} has no device count; write it like {named.preset}:8"
            )
        usual = usual_per_node(preset.device, preset.per_node, count)
        cluster = cls(preset.device, count, usual, preset.link, preset.network, preset.host)
        return cluster._adjusted(_agreed(name, "per_node", named.per_node, per_node), network)

    @classmethod
    def load(
        cls, path: PathLike, *, per_node: int | str | None = None, network: str | None = None
    ) -> "Cluster":
        """The cluster that a TOML file describes."""
        return read_cluster_file(path, cls)._adjusted(per_node, network)

    def _resized(self, devices: int) -> "Cluster":
        """Where a job takes the usual part of each rack, that part follows the count."""
        most = next((p.per_node for p in PRESETS.values() if p.device == self.device), 0)
        is_usual = most and self.per_node == usual_per_node(self.device, most, self.devices)
        per_node = usual_per_node(self.device, most, devices) if is_usual else self.per_node
        return replace(self, devices=devices, per_node=per_node)

    def _adjusted(self, per_node: int | str | None, network: str | None) -> "Cluster":
        cluster = self
        if per_node is not None:
            cluster = replace(self, per_node=_checked_count("per_node", per_node))
        if network is None:
            return cluster
        rate = parse_network_rate(network, "network")
        return replace(cluster, network=replace(cluster.network, bytes_per_second=rate))

    def _repr_html_(self) -> str:
        """Its topology, then one device's figures and the totals."""
        device = self.device
        usable = device.usable_bytes
        compute = (
            f"{device.flops_per_second / 1e12:,.4g} TFLOP/s a device in bfloat16,"
            f" {self.devices * device.flops_per_second / 1e15:,.2f} PFLOP/s in all"
        )
        memory = (
            f"{show_bytes(usable)} a device after a reserve of {show_bytes(device.reserve_bytes)},"
            f" at {device.memory_bytes_per_second / 1e9:,.0f} GB/s;"
            f" {show_bytes(self.devices * usable)} in all"
        )
        return stacked(
            Page([("Cluster", [repr(self)]), ("Compute", [compute]), ("Memory", [memory])], {})
        )

    def __repr__(self) -> str:
        nodes = -(-self.devices // self.per_node)
        text = f"{self.devices:,} x {self.device.name}"
        if self.device.approximate:
            text += " (approximate figures)"
        if self.devices > 1:
            text += ", one node" if nodes == 1 else f", {nodes:,} nodes of {self.per_node}"
        if self.in_a_node > 1:
            text += f", {self.link.name} at {self.link.bytes_per_second / 1e9:g} GB/s"
            text += self._missing_wraparound()
        if nodes > 1:
            text += f", network at {self.network.bytes_per_second * 8 / 1e9:g} Gb/s per device"
        return text

    def _missing_wraparound(self) -> str:
        sides = torus_dimensions(self.link)
        wrapped = wrapped_sides(self.link, self.in_a_node)
        if sides in (1, wrapped):
            return ""
        if wrapped:
            return f" with wrap-around links on {wrapped} of its {sides} sides"
        return " with no wrap-around links"


def _checked_count(field: str, given: object) -> int:
    count = read_count(given)
    if count is None or not 1 <= count <= MAX_DEVICES:
        raise ShardplanError(
            f"{_COUNTS[field]} is {given!r}; use a whole number from 1 to the limit,"
            f" {MAX_DEVICES:,}"
        )
    return count


def _agreed(name: str, field: str, in_name: int | None, given: int | str | None) -> int | None:
    """A count that the cluster's name may give, and an argument too."""
    if given is None:
        return in_name
    count = _checked_count(field, given)
    if in_name not in (None, count):
        raise ShardplanError(
            f"{_COUNTS[field]} is {count:,}, but {name!r} makes it {in_name:,}; give it once"
        )
    return count


def check_cluster(cluster: object) -> None:
    """Refuse anything else, such as the command line's `h100:8`."""
    if not isinstance(cluster, Cluster):
        raise ShardplanError(
            f"{cluster!r} is not a Cluster; make one with Cluster.preset, like"
            " Cluster.preset('h100:8'), or from a file with Cluster.load"
        )

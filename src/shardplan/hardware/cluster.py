"""Some number of one kind of device, in nodes joined by a network."""

from dataclasses import dataclass, replace
from numbers import Integral

from shardplan.errors import ShardplanError
from shardplan.files import PathLike
from shardplan.hardware.cluster_file import read_cluster_file
from shardplan.hardware.device import Device, Link
from shardplan.hardware.presets import find_preset
from shardplan.hardware.units import parse_bytes_per_second

MAX_DEVICES = 262_144


@dataclass(frozen=True, repr=False)
class Cluster:
    """The hardware to plan for. Make one with `Cluster.preset` or `Cluster.load`."""

    device: Device
    devices: int
    per_node: int
    link: Link
    network: Link

    def __post_init__(self) -> None:
        for what, field in (("the device count", "devices"), ("devices per node", "per_node")):
            count = getattr(self, field)
            if not isinstance(count, Integral) or not 1 <= int(count) <= MAX_DEVICES:
                raise ShardplanError(
                    f"{what} is {count!r}; use a whole number from 1 to the limit, {MAX_DEVICES:,}"
                )
            object.__setattr__(self, field, int(count))
        if self.network.bytes_per_second <= 0:
            raise ShardplanError("the network's bandwidth is 0; give a rate such as 400Gb/s")

    @classmethod
    def preset(
        cls, name: str, devices: int, *, per_node: int | None = None, network: str | None = None
    ) -> "Cluster":
        """A built-in device, such as `h100`. `network` is a rate per device, such as `400Gb/s`."""
        preset = find_preset(name)
        cluster = cls(preset.device, devices, preset.per_node, preset.link, preset.network)
        return cluster._adjusted(per_node, network)

    @classmethod
    def load(
        cls, path: PathLike, *, per_node: int | None = None, network: str | None = None
    ) -> "Cluster":
        """The cluster that a TOML file describes."""
        return read_cluster_file(path, cls)._adjusted(per_node, network)

    def _adjusted(self, per_node: int | None, network: str | None) -> "Cluster":
        cluster = self if per_node is None else replace(self, per_node=per_node)
        if network is None:
            return cluster
        rate = parse_bytes_per_second(network, "network")
        return replace(cluster, network=replace(cluster.network, bytes_per_second=rate))

    def _repr_html_(self) -> str:
        from shardplan.report import display

        return display.cluster(self)

    def __repr__(self) -> str:
        nodes = -(-self.devices // self.per_node)
        text = f"{self.devices:,} x {self.device.name}"
        if self.device.approximate:
            text += " (approximate figures)"
        if self.devices > 1:
            text += ", one node" if nodes == 1 else f", {nodes:,} nodes of {self.per_node}"
        if min(self.devices, self.per_node) > 1:
            text += f", {self.link.name} at {self.link.bytes_per_second / 1e9:g} GB/s"
        if nodes > 1:
            text += f", network at {self.network.bytes_per_second * 8 / 1e9:g} Gb/s per device"
        return text


def check_cluster(cluster: object) -> None:
    """Refuse anything else, such as the command line's `h100:8`."""
    if not isinstance(cluster, Cluster):
        raise ShardplanError(f"{cluster!r} is not a Cluster; make one with Cluster.preset")

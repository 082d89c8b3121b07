"""The constants that measurements can fit, by their keys in a cluster file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardplan.hardware.cluster import Cluster

_LEAST_EFFICIENCY = 1e-4


@dataclass(frozen=True)
class Constant:
    """One field of the fit of a cluster's `device`, `link` or `network`."""

    table: str
    key: str
    field: str
    least: float
    most: float
    small: float  # a value below this is as good as none
    # A constant that the rows can't tell from this one keeps its proportion to it.
    follower: "Constant | None" = None

    def __str__(self) -> str:
        return f"{self.table}.{self.key}"

    @property
    def is_a_rate(self) -> bool:
        """Whether more of it makes things quicker."""
        return self.key.endswith(("efficiency", "gain"))

    def of(self, cluster: Cluster) -> float:
        """Its value in a cluster."""
        return float(getattr(getattr(cluster, self.table).fit, self.field))


def _efficiency(table: str, key: str) -> Constant:
    return Constant(table, key, key, _LEAST_EFFICIENCY, 1, _LEAST_EFFICIENCY)


def _of_a_link(table: str) -> tuple[Constant, ...]:
    hop = Constant(table, "hop", "hop_seconds", 0, 1, 1e-6)
    return (
        _efficiency(table, "efficiency"),
        Constant(table, "launch", "launch_seconds", 0, 1, 5e-6, hop),
        hop,
        Constant(table, "ramp", "ramp", 0, 2, 0.5),
    )


# Each list starts with what matters most, which wins where the rows can't tell two apart.
NETWORK = _of_a_link("network")
ALL_REDUCE_GAIN = Constant("link", "all_reduce_gain", "all_reduce_gain", 1, 2, 1)
LINK = (*_of_a_link("link"), ALL_REDUCE_GAIN, Constant("link", "own_share", "own_share", 0, 1, 0.5))
KERNELS = (
    _efficiency("device", "compute_efficiency"),
    Constant("device", "launch", "launch_seconds", 0, 1, 2e-6),
    _efficiency("device", "memory_efficiency"),
    Constant("device", "edge", "edge_elements", 0, 1e3, 50),
    Constant("device", "depth", "depth_elements", 0, 1e3, 50),
)
STEPS = (KERNELS[0], NETWORK[0], LINK[0], KERNELS[1], KERNELS[2], LINK[1], ALL_REDUCE_GAIN)


def with_followers(cluster: Cluster, values: Mapping[Constant, float]) -> dict[Constant, float]:
    """These values, and those of the constants that move with them."""
    moved = dict(values)
    for leader, value in values.items():
        if (follower := leader.follower) and follower not in values and leader.of(cluster):
            moved[follower] = min(follower.of(cluster) * value / leader.of(cluster), follower.most)
    return moved


def with_values(cluster: Cluster, values: Mapping[Constant, float]) -> Cluster:
    """The cluster with these values, and nothing else changed."""
    for constant, value in values.items():
        part = getattr(cluster, constant.table)
        part = replace(part, fit=replace(part.fit, **{constant.field: float(value)}))
        cluster = replace(cluster, **{constant.table: part})
    return cluster

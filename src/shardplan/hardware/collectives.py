"""The time of one collective: latency plus bandwidth over the links that its group crosses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.hardware.cluster import Cluster
from shardplan.hardware.kernels import Amount
from shardplan.hardware.mesh import Group
from shardplan.hardware.torus import Rings, rings_of, share_of_bandwidth

CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute"]

# nccl-tests' sendrecv between H100 nodes reaches about half of one network card's rate.
_POINT_TO_POINT_NETWORK_SHARE = 0.5


class Routing(NamedTuple):
    """How an all-to-all carries rows to or from experts."""

    choices: int  # the rows of each token
    imbalance: float  # the fullest device's load over the mean
    sends_tokens_once: bool  # to each place that has any of their experts, as DeepEP does


@dataclass(frozen=True)
class CollectiveCost:
    """What one kind of collective costs on one group, or on each of many, for any buffer."""

    latency_seconds: Amount
    seconds_per_byte: Amount
    ramp: Amount

    def on(self, groups: NDArray[np.intp]) -> "CollectiveCost":
        """Of many groups, those at these places in their flattened array."""
        parts = self.latency_seconds, self.seconds_per_byte, self.ramp
        return CollectiveCost(*(np.take(part, groups) for part in parts))

    def seconds(self, buffer_bytes: Amount, bucket_bytes: float = 0.0) -> Amount:
        """`buffer_bytes` is one device's whole buffer, as nccl-tests counts it. One that is
        smaller than a bucket pays for its share of one.
        """
        if bucket_bytes:
            sent = np.maximum(buffer_bytes, bucket_bytes)
            return self.seconds(sent) * buffer_bytes / sent
        transfer = buffer_bytes * self.seconds_per_byte
        ramp: Amount = self.ramp * (self.latency_seconds * transfer) ** 0.5
        return self.latency_seconds + transfer + ramp


def collective_cost(
    cluster: Cluster,
    kind: CollectiveKind,
    group: Group,
    doubling_seconds: float = 0.0,
    routing: Routing | None = None,
) -> CollectiveCost:
    """Every group of the mesh runs at once, so each has only its own members' network cards.

    `doubling_seconds` gives the latency of an engine's own all-reduce, which needs NVLink.
    """
    if group.size == 1:
        return CollectiveCost(0.0, 0.0, 0.0)
    slowest = cluster.link if group.nodes == 1 else cluster.network
    latency = slowest.fit.launch_seconds + _hop_seconds(cluster, kind, group)
    if doubling_seconds and kind == "all_reduce" and slowest.name == "NVLink":
        latency = doubling_seconds * math.log2(group.size)
    inside, across = _inside_seconds(cluster, kind, group), _across_seconds(cluster, kind, group)
    seconds_per_byte = max(inside, across)
    if routing and kind == "all_to_all":
        seconds_per_byte = _routed_seconds(cluster, group, routing, inside, across)
    return CollectiveCost(latency, seconds_per_byte, slowest.fit.ramp)


def collective_costs(
    cluster: Cluster,
    kind: CollectiveKind,
    groups: Sequence[Group],
    doubling_seconds: float = 0.0,
    routing: Routing | None = None,
) -> CollectiveCost:
    """With an entry for each group."""
    costs = {g: collective_cost(cluster, kind, g, doubling_seconds, routing) for g in set(groups)}
    rows = {g: (own.latency_seconds, own.seconds_per_byte, own.ramp) for g, own in costs.items()}
    return CollectiveCost(*np.array([rows[group] for group in groups]).T.copy())


def _routed_seconds(
    cluster: Cluster, group: Group, routing: Routing, inside: float, across: float
) -> float:
    """Seconds per byte of rows, given those of a plain all-to-all on each kind of link."""
    if routing.sends_tokens_once:  # a node's devices pass on what they got from every node
        across *= _distinct_share(group.nodes, routing.choices)
        inside *= _distinct_share(group.size, routing.choices) * group.nodes
        return routing.imbalance * max(inside, across)
    # Rows arrive in the order of their senders, so they are copied into that of their experts.
    device = cluster.device
    sorting = 2 / (device.memory_bytes_per_second * device.fit.memory_efficiency)
    return routing.imbalance * (max(inside, across) + sorting)


def _distinct_share(places: int, choices: int) -> float:
    """How many different places some even, independent choices reach, over their number."""
    return float(places * (1 - (1 - 1 / places) ** choices) / choices)


def _hop_seconds(cluster: Cluster, kind: CollectiveKind, group: Group) -> float:
    inside, across = cluster.link.fit.hop_seconds, cluster.network.fit.hop_seconds
    if kind == "permute":
        return inside if group.nodes == 1 else across
    rings = _rings(cluster, group)
    hops_in_node = rings.count * (rings.length - 1)
    if kind == "all_reduce":  # up and down a tree of nodes
        return 2 * (hops_in_node * inside + math.log2(group.nodes) * across)
    if kind == "all_to_all":  # a message to each peer, with no relay
        return hops_in_node * inside + (group.nodes - 1) * across
    return group.nodes * hops_in_node * inside + (group.nodes - 1) * across  # a ring


def _rings(cluster: Cluster, group: Group) -> Rings:
    """The rings that a node's members form: one, except on a torus."""
    return rings_of(cluster.link, min(cluster.devices, cluster.per_node), group.size / group.nodes)


def _inside_seconds(cluster: Cluster, kind: CollectiveKind, group: Group) -> float:
    """Seconds per byte of buffer on the links within a node."""
    link, members = cluster.link, group.size / group.nodes
    if members == 1:
        return 0.0
    rate = link.bytes_per_second * link.fit.efficiency
    if link.topology == "full_mesh":  # only the links to other members carry anything
        rate *= (1 if kind == "permute" else members - 1) / (cluster.per_node - 1)
    elif link.topology != "switch":
        rings = _rings(cluster, group)
        rate *= share_of_bandwidth(link, rings)
        if kind in ("all_to_all", "permute"):  # bytes travel a quarter of the way round each ring
            rate /= max(1.0, rings.count * rings.length / 4)
    if kind == "permute":
        return 1 / rate
    if kind == "all_to_all":
        return (members - 1 + link.fit.own_share) / group.size / rate
    gather = (group.size - 1 + link.fit.own_share) / group.size / rate
    if kind != "all_reduce":
        return gather
    return 2 * gather / (link.fit.all_reduce_gain if group.nodes == 1 else 1.0)


def _across_seconds(cluster: Cluster, kind: CollectiveKind, group: Group) -> float:
    """Seconds per byte of buffer on the network between nodes."""
    if group.nodes == 1:
        return 0.0
    card = cluster.network.bytes_per_second * cluster.network.fit.efficiency
    if kind == "permute":
        return 1 / (card * _POINT_TO_POINT_NETWORK_SHARE)
    if kind == "all_to_all":
        return (1 - group.fewest_in_a_node / group.size) / card
    gather = (1 - 1 / group.size) / (card * group.fewest_in_a_node)  # one ring for each card
    return 2 * gather if kind == "all_reduce" else gather

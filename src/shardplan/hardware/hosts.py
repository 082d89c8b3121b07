"""The time of moving tensors between a device and its node's main memory, and of working there."""

from shardplan.hardware.cluster import Cluster
from shardplan.hardware.kernels import Amount
from shardplan.hardware.presets import DIRECT, PCIE


def transfer_seconds(cluster: Cluster, size_bytes: Amount) -> Amount:
    """One way, while the node's other devices do the same. They share PCIe switches."""
    fit = PCIE if cluster.in_a_node > 1 else DIRECT
    return size_bytes / (cluster.host.link_bytes_per_second * fit.efficiency)


def host_seconds(cluster: Cluster, moved_bytes: Amount) -> Amount:
    """Of one device's work on the CPUs, which is bound by main memory's rate."""
    return moved_bytes / cluster.host.memory_bytes_per_second

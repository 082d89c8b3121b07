"""The cluster that this job runs on."""

import os
from typing import Any

import torch
import torch.distributed as dist

from shardplan.engines.torch.shards.ranks import this_device
from shardplan.errors import warn
from shardplan.extras import require
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.cluster_file import cluster_from
from shardplan.hardware.names import preset_key, sibling_preset

# Both are assumed. An unknown card is likelier on PCIe than on NVLink, and CPUs are for trials.
_LIKE_AN_UNKNOWN_CARD = "l40s"
_CPU = {"name": "CPU", "flops": "100GFLOP/s", "float32_share": 1, "memory_bandwidth": "20GB/s"}


def cluster_at_hand() -> Cluster:
    """The device's name picks a preset, and its memory is what the driver reports."""
    device, ranks = this_device(), dist.get_world_size()
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    tables: dict[str, Any] = {"devices": ranks, "per_node": per_node}
    if device.type == "cpu":
        memory = require("psutil", "transformers", "Trainer").virtual_memory().total // per_node
        tables["device"] = _CPU | {"memory": f"{memory}B", "exposed_share": 1, "approximate": True}
        tables |= {"link": {"bandwidth": "2GB/s"}, "network": {"bandwidth": "10Gb/s"}}
        return cluster_from(tables, Cluster)
    found = torch.get_device_module(device.type).get_device_properties(device)
    tables["device"] = {"name": found.name, "memory": f"{found.total_memory}B"}
    tables["preset"] = preset_key(found.name) or sibling_preset(found.name) or _LIKE_AN_UNKNOWN_CARD
    if not preset_key(found.name):
        warn(
            f"{found.name} has no preset, so it is planned at the speeds of {tables['preset']};"
            " for its own, pass a plan that was made with a cluster file"
        )
    return cluster_from(tables, Cluster)

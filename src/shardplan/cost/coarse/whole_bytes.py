"""What each kind of block would hold on one device, as the backward pass starts.

No device of a mesh holds less than an even share of that, and a micro-batch no less than its share.
"""

from collections import defaultdict

import numpy as np

from shardplan.cost.options import Options
from shardplan.cost.pricing import Pricing
from shardplan.graph.recomputation import FULL, MODES, SELECTIVE
from shardplan.hardware.cluster import Cluster
from shardplan.hardware.mesh import Mesh
from shardplan.layout.resharding import CollectiveCosts
from shardplan.solver.problem import Table
from shardplan.step.keys import OnTensor, memory_kind
from shardplan.step.lifetimes import Content, only_in
from shardplan.step.pipeline.stages import Stages
from shardplan.step.step import Step

# The loss's block has no recomputation, so in it these modes stand for a loss in chunks.
IN_CHUNKS = SELECTIVE | FULL


class WholeBytes:
    """The totals are by kind of block and mode of recomputation.

    `at_node` has the parts that follow one copy's layout, by node, content and mode.
    """

    def __init__(self, step: Step, stages: Stages, cluster: Cluster) -> None:
        one_device = CollectiveCosts(cluster._resized(1), Mesh.unnamed([1]))
        pricing, moment = Pricing(Options(step, one_device)), step.clock.turn + step.clock.training
        firsts = stages.first_of_each_kind
        kind_of_block = {block: kind for kind, block in enumerate(firsts)}
        kinds = np.array([kind_of_block.get(blocks[0], -1) for blocks in step.places.owners])
        self.resident, self.temporaries, self.activations = np.zeros((3, len(firsts), len(MODES)))
        self.loss_block = _block_of_loss_switch(step)
        totals = {"temporaries": self.temporaries, "activations": self.activations}
        self.at_node: dict[tuple[int, Content], Table] = defaultdict(lambda: np.zeros(len(MODES)))
        for key, rows in step.places.uses.items():
            is_held = (kinds[rows[:, 0]] >= 0) & (rows[:, 1] <= moment) & (moment < rows[:, 2])
            for owner, _, _, *nodes in rows[is_held].tolist():
                table, kind = pricing.use(key), kinds[owner]
                size = table.min()
                if nodes[-1] == step.nodes.layer_switches.get(firsts[kind]):
                    size = table.reshape(-1, len(MODES)).min(axis=0)
                elif nodes[-1] == step.nodes.loss_switch and firsts[kind] == self.loss_block:
                    size = table.reshape(-1, 2).min(axis=0)[list(map(int, only_in(IN_CHUNKS)))]
                totals.get(memory_kind(key), self.resident)[kind] += size
                lasts = memory_kind(key) != "temporaries"
                if lasts and isinstance(key, OnTensor) and key.part.copied_from is None:
                    self.at_node[nodes[0], key.part.content] += size


def _block_of_loss_switch(step: Step) -> int | None:
    if step.nodes.loss_switch is None:
        return None
    block = step.nodes.block_of[step.nodes.loss_switch]
    return None if block in step.nodes.layer_switches else block

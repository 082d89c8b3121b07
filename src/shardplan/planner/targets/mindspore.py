"""What MindSpore can run."""

from shardplan.planner.targets.target import Target


class MindSpore(Target):
    """`target="mindspore"`."""

    title = "MindSpore"

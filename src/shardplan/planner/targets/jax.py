"""What JAX can run."""

from shardplan.planner.targets.target import Target


class Jax(Target):
    """`target="jax"`."""

    title = "JAX"

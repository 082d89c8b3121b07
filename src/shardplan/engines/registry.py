"""Every engine, by name. A new one is a folder here, and its name in `NAMES`.

The folder's `engine.py` defines `ENGINE`, an instance of a subclass of `request.engine.Engine`.
Its `export.py` defines `written(plan)`, the text that `shardplan export` gives. A `RecipeEngine`
needs no `export.py`, since its `settings` method writes that text. Neither file may import the
engine's own library: planning and exporting work without it.
"""

import importlib

from shardplan.errors import unknown
from shardplan.request.engine import Engine

NAMES = ("torch", "jax", "mindspore", "megatron", "torchtitan", "transformers", "vllm", "sglang")
# What a plan for transformers is exported as: its launchers' files, or its own arguments.
TRAINER_FORMATS = ("accelerate", "deepspeed", "axolotl", "transformers")


def usual_spelling(name: object) -> str:
    """`PyTorch` is `torch`."""
    spelled = str(name).strip().lower()
    return "torch" if spelled == "pytorch" else spelled


def find_engine(name: object) -> Engine:
    """Only that engine's description is loaded."""
    if (folder := usual_spelling(name)) not in NAMES:
        raise unknown("target", name, NAMES)
    engine: Engine = importlib.import_module(f"shardplan.engines.{folder}.engine").ENGINE
    return engine

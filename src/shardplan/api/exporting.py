"""A plan as the text of each format that it can be exported to. None needs its framework."""

import importlib
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from shardplan import files
from shardplan.engines.registry import NAMES, TRAINER_FORMATS, find_engine, usual_spelling
from shardplan.errors import ShardplanError, unknown, warn
from shardplan.request.recipe_engine import RecipeEngine
from shardplan.result.record import PlanRecord

# The formats that are no engine's, and the module whose `written` gives the text of each.
_OTHER_FORMATS = {"html": "report.page", "iopddl": "analysis.iopddl"}
_FORMATS = tuple(dict.fromkeys((*NAMES, *TRAINER_FORMATS, *_OTHER_FORMATS)))


class Export(NamedTuple):
    """Launch settings come with a `verdict`: how their recipe compares with the plan."""

    text: str
    verdict: str = ""


def checked_format(to: str) -> str:
    """In its usual spelling."""
    if (name := usual_spelling(to)) not in _FORMATS:
        raise unknown("format", to, _FORMATS)
    return name


def exported(
    plan: PlanRecord, to: str, naming: AbstractContextManager[None] | None = None
) -> Export:
    """Only the module of that format is loaded. `naming` can name the plan's file in an error."""
    name = checked_format(to)
    if name in TRAINER_FORMATS:
        from shardplan.engines.transformers.settings import export

        return Export(*export.written(name, plan))
    if name in NAMES and isinstance(engine := find_engine(name), RecipeEngine):
        from shardplan.engines.launch.export import written

        return Export(*written(engine, plan))
    module = _OTHER_FORMATS.get(name, f"engines.{name}.export")
    with naming or nullcontext():
        return Export(importlib.import_module(f"shardplan.{module}").written(plan))


def save(path: files.PathLike, text: str, to: str, overwrite: bool) -> None:
    """No file is replaced silently, and settings, which people edit, only if that is asked for."""
    content = text.encode()
    with files.naming(files.checked_path(path)):
        is_lost = Path(path).is_file() and Path(path).read_bytes() not in (b"", content)
    if is_lost and not overwrite and checked_format(to) in TRAINER_FORMATS:
        raise ShardplanError(
            f"{path} exists; give another name, or --overwrite (in Python, overwrite=True)"
        )
    files.write(path, content)
    if is_lost and not overwrite:
        warn(f"replaced {path}")

"""Frameworks are optional, and are imported at first use."""

import importlib
from typing import Any

from shardplan.errors import ShardplanError


def require(module: str, extra: str, purpose: str) -> Any:
    """A framework's module, or an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # as a compiled module reports Ctrl-C
            raise error.__cause__ from None
        raise ShardplanError(
            f"{purpose} needs {module} ({error}); install shardplan's {extra} extra, as with"
            f" pip install '.[{extra}]' in a clone"
        ) from None

"""numba's compiler, for the few loops that numpy can't run quickly. It is slow to load."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


@cache
def can_keep_compiled_code() -> bool:
    """Whether numba can write to `NUMBA_CACHE_DIR`, beside this file, or in the user's home."""
    try:
        numba.njit(lambda: None, cache=True)  # this looks for a folder, and compiles nothing
    except RuntimeError:
        return False
    return True


def compiled(function: F) -> F:
    """JIT-compile at the first call, cached on disk if possible, and run without the GIL."""
    is_kept = can_keep_compiled_code()
    return cast(F, numba.njit(function, cache=is_kept, nogil=True, error_model="numpy"))

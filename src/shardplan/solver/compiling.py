"""numba's compiler, for the few loops that numpy can't run quickly. It is slow to load."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def can_keep_compiled_code(function: Callable[..., object]) -> bool:
    """Whether numba can write to `NUMBA_CACHE_DIR`, beside its file, or in the user's home."""
    try:
        numba.njit(function, cache=True)  # this looks for a folder, and compiles nothing
    except RuntimeError:
        return False
    return True


def compiled(function: F) -> F:
    """JIT-compile at the first call, cached on disk if possible, and run without the GIL."""
    is_kept = can_keep_compiled_code(function)
    return cast(F, numba.njit(function, cache=is_kept, nogil=True, error_model="numpy"))

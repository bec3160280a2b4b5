"""Compiles kernels with Numba: without the GIL, and cached on disk."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any
from zlib import crc32

import numba
from numba.core.registry import cpu_target

inlined = numba.njit(inline="always")


@cache
def _sources_checksum() -> int:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return crc32(b"".join(file.read_bytes() for file in files))


def _require_half_floats() -> None:
    # Without F16C, LLVM would abort the process over a missing conversion routine.
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    if platform.machine() in ("x86_64", "AMD64") and "+f16c" not in features:
        raise RuntimeError(
            "qcomm's CPU kernels need the F16C instructions, which this CPU lacks or "
            "NUMBA_CPU_NAME or NUMBA_CPU_FEATURES hides."
        )


def compile_kernel(
    function: Callable[..., Any], signature: str, variant: str = "", **options: Any
) -> Any:
    _require_half_floats()
    # Numba names cache files after the function and watches only that function's source file.
    # A name per variant also keeps ranks that compile at once from writing to the same file.
    function.__qualname__ = f"{function.__name__}_{variant}_{_sources_checksum():08x}"
    options.update(nogil=True, error_model="numpy")
    try:
        return numba.njit(signature, cache=True, **options)(function)
    except (RuntimeError, OSError) as error:
        warnings.warn(
            f"qcomm cannot cache its kernels, so each process compiles them again ({error}). "
            "Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )
        return numba.njit(signature, **options)(function)


def kernel(signature: str, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that leaves `compile_kernel` to the first call."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = cache(lambda: compile_kernel(function, signature, **options))
        return wraps(function)(lambda *arguments: compiled()(*arguments))

    return decorate

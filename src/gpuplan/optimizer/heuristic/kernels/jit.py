"""Compiling kernels, with a cache that an edit to any of them invalidates."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]

# Reference counting is off: it would touch every array of a tuple at every call.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A function that only other kernels call. Calling it from Python would crash: it has no wrapper."""
    return _compile(function, no_cpython_wrapper=True)


def inlined(function: Function) -> Function:
    """A hot kernel, to which passing the tuples would cost more than its work. Each one slows compiling."""
    return _compile(function, no_cpython_wrapper=True, forceinline=True)


def merged(function: Function) -> Function:
    """A kernel with one caller, which is compiled as part of it. Numba optimizes each level of calls anew."""
    return _compile(function, inline="always")


def entry_point(function: Function) -> Function:
    """A kernel that Python calls.

    Numba checks only a function's own file, and would keep stale copies of the kernels that it calls.
    It names the cache after the function, so the name carries a digest of the whole package.
    """
    function.__qualname__ += f"_{_DIGEST}"
    return _compile(function, cache=True, nogil=True)


def _compile(function: Function, **options: Any) -> Function:
    return cast(Function, numba.njit(**_OPTIONS, **options)(function))

"""Running kernels: compiled by Numba on first use, or as plain Python inside `interpreted()`.

Both ways give the same answers. Interpreted kernels see memoryviews in place of arrays, since those are
quicker to index and give Python's own numbers. So a kernel may use only an array's `len`, its `shape` and
single elements: no slice, row or method.

Compiled kernels are cached until one of them is edited: in `NUMBA_CACHE_DIR` if that is set, or else beside
the package, or else in the user's cache folder.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]

# Reference counting is off: it would touch every array of a tuple at every call.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_is_interpreted = ContextVar("is_interpreted", default=False)


def kernel(function: Function) -> Function:
    """A function that only other kernels call."""
    return _marked(function, no_cpython_wrapper=True)


def inlined(function: Function) -> Function:
    """A hot kernel, to which passing the tuples would cost more than its work. Each one slows compiling."""
    return _marked(function, no_cpython_wrapper=True, forceinline=True)


def merged(function: Function) -> Function:
    """A kernel with one caller, which is compiled as part of it. Numba optimizes each level of calls anew."""
    return _marked(function, inline="always")


def entry_point(function: Function) -> Function:
    """A kernel that Python calls."""
    _marked(function, nogil=True)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if _is_interpreted.get():
            return function(*map(_viewed, arguments))
        return _cached_on_disk(function)(*arguments)

    return cast(Function, call)


@contextmanager
def interpreted() -> Iterator[None]:
    """Run kernels as plain Python. That is hundreds of times slower, but does not even import Numba."""
    token = _is_interpreted.set(True)
    try:
        yield
    finally:
        _is_interpreted.reset(token)


def _marked(function: Function, **options: Any) -> Function:
    vars(function)["numba_options"] = _OPTIONS | options
    return function


def _viewed(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return type(argument)(*map(_viewed, argument))
    return argument.data if isinstance(argument, np.ndarray) else argument


@cache
def _cached_on_disk(function: FunctionType) -> Any:
    compiled = _compiled(function)
    with suppress(RuntimeError):  # No folder is writable, so each process compiles for itself.
        compiled.enable_caching()
    return compiled


@cache
def _compiled(function: FunctionType) -> Any:
    """Numba's version of a kernel, made from a copy that calls Numba's versions of the others."""
    import numba

    names = function.__globals__
    called = [name for name in function.__code__.co_names if hasattr(names.get(name), "numba_options")]
    copy = FunctionType(function.__code__, names | {name: _compiled(names[name]) for name in called})
    # Numba checks only a function's own file, and would keep stale copies of the kernels that it calls.
    # It names the cache after the function, so the name carries a digest of the whole package.
    copy.__qualname__ += f"_{_DIGEST}"
    return numba.njit(**vars(function)["numba_options"])(copy)

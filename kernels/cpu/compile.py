"""How the CPU kernels are compiled."""

import re
import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import event

from ..notice import announce_compiling, count_kernel
from .disk_cache import cache_on_disk
from .linking import optimising_once

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_MARK = "_kvstream_"  # in a kernel's name, before its version


class _DryRun(threading.local):
    asked: dict[Any, tuple[Any, ...]] | None = None  # each kernel's types, while none is to run


dry_run = _DryRun()
ENTRIES: dict[tuple[str, str], Any] = {}  # each kernel, by its `entry_name`


def entry_name(function: Callable[..., Any]) -> tuple[str, str]:
    return function.__module__, function.__qualname__


@cache
def _version(path: Path) -> int:
    """A checksum of a file and of all that it imports from this package. numba's cache watches
    only a kernel's own file, and ours inline code from their neighbours."""
    source = path.read_text("utf-8")
    imports = re.findall(r"^from (\.+)([\w.]*) import (\w*)", source, re.MULTILINE)
    paths = [
        path.parents[len(dots) - 1].joinpath(*(module or name).split(".")).with_suffix(".py")
        for dots, module, name in imports
    ]
    return zlib.crc32(f"{source}{[_version(path) for path in paths if path.exists()]}".encode())


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """An entry point from Python."""
    function.__qualname__ += f"{_MARK}{_version(Path(function.__code__.co_filename)):08x}"
    count_kernel(function)
    compiled = numba.njit(function, nogil=True, parallel=parallel, **_OPTIONS)
    cache_on_disk(compiled)
    ENTRIES[entry_name(function)] = compiled
    return compiled


def step_kernel(function: Callable[..., Any], parallel: bool = False) -> Callable[..., Any]:
    """An entry point whose arguments always have the same types, and so are typed only once."""
    compiled, entry = kernel(function, parallel), None

    def launch(*args: Any) -> Any:
        nonlocal entry
        if (asked := dry_run.asked) is not None:
            if not entry and compiled not in asked:
                asked[compiled] = tuple(map(numba.typeof, args))
            return None
        entry = entry or compiled.compile(tuple(map(numba.typeof, args)))
        return entry(*args)

    return launch


def threaded_kernel(function: Callable[..., Any]) -> Callable[..., None]:
    """A step kernel whose first argument, supplied here, is the number of threads."""
    from .threads import on_threads  # it imports torch, which replay does without

    return partial(on_threads, step_kernel(function, parallel=True))


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call. It may allocate."""
    return _for_any_constant(numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def borrowing(function: Callable[..., Any]) -> Any:
    """A function that an inner loop calls, and that is too large to repeat at each call."""
    return numba.njit(function, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)


def inline(function: Callable[..., Any]) -> Any:
    """Part of an inner loop. It borrows its arrays, since counting references is atomic."""
    options = {"no_cpython_wrapper": True, "forceinline": True, "_nrt": False, **_OPTIONS}
    return _for_any_constant(numba.njit(function, **options))


def _for_any_constant(compiled: Any) -> Any:
    """numba would compile a function anew for each constant that it is called with. LLVM folds
    constants in any case, as it inlines."""
    template_for = compiled.get_call_template

    def plain(kind: Any) -> Any:
        if isinstance(kind, types.BaseAnonymousTuple):
            return types.Tuple(tuple(map(plain, kind)))
        return types.unliteral(kind)

    compiled.get_call_template = lambda args, kws: template_for(tuple(map(plain, args)), kws)
    return compiled


class _Compilations(event.Listener):
    """numba calls it around each function that it does not find on disk."""

    def __init__(self) -> None:
        self._open: list[ExitStack] = []

    def on_start(self, started: Any) -> None:
        function = started.data["dispatcher"].py_func
        self._open.append(ExitStack())
        if _MARK in function.__qualname__:
            announce_compiling(function, "CPU")
            self._open[-1].enter_context(optimising_once())

    def on_end(self, ended: Any) -> None:
        self._open.pop().close()


event.register("numba:compile", _Compilations())

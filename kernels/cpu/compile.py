"""How the CPU kernels are compiled, cached on disk and spread over threads."""

import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import event

# numba's cache watches only a kernel's own file, and ours inline code from their neighbours.
_SOURCES = sorted([*Path(__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("*.py")])
_VERSION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """An entry point from Python."""
    function.__qualname__ += f"_{_VERSION:08x}"
    compiled = numba.njit(function, nogil=True, parallel=parallel, **_OPTIONS)
    try:
        compiled.enable_caching()
    except RuntimeError:
        _say("no folder is writable, so kernels compile on every run; set NUMBA_CACHE_DIR")
    return compiled


def threaded_kernel(function: Callable[..., Any]) -> Callable[..., None]:
    """An entry point whose first argument, supplied here, is the number of threads."""
    compiled = kernel(function, parallel=True)

    def launch(*args: Any) -> None:
        import torch

        with _launch_guard():
            threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
            if getattr(_this_thread, "threads", 0) != threads:
                numba.set_num_threads(threads)
                _this_thread.threads = threads
            compiled(threads, *args)

    return launch


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call. It may allocate."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def inline(function: Callable[..., Any]) -> Any:
    """Part of an inner loop. It borrows its arrays, since counting references is atomic."""
    return numba.njit(function, no_cpython_wrapper=True, forceinline=True, _nrt=False, **_OPTIONS)


_this_thread = threading.local()


@cache
def _launch_guard() -> AbstractContextManager[Any]:
    import torch

    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts numba's threads, which resets the OpenMP count torch uses
    torch.set_num_threads(threads)
    # Without OpenMP or TBB, numba aborts on launches from two threads at once.
    return threading.Lock() if numba.threading_layer() == "workqueue" else nullcontext()


@cache
def _say(message: str) -> None:
    print(f"kvstream: {message}", file=sys.stderr, flush=True)


class _Announcer(event.Listener):
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__qualname__.endswith(f"_{_VERSION:08x}"):
            _say("compiling CPU kernels; this takes up to a minute, once, and is cached on disk")

    def on_end(self, ended: Any) -> None:
        """Nothing to add."""


event.register("numba:compile", _Announcer())

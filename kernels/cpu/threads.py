"""The threads that CPU kernels run on: as many as torch uses, in forked processes too."""

import os
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int
from functools import cache
from importlib import import_module
from typing import Any

import numba
import torch

from ..notice import say_once


class _ThisThread(threading.local):
    wanted = threads = 0


_this_thread = _ThisThread()
_lost_threads = False  # in a fork


def on_threads(kernel: Callable[..., None], *args: Any) -> None:
    """Calls a parallel kernel, with the number of threads as its first argument."""
    lock, wanted = _start(), torch.get_num_threads()
    if _this_thread.wanted != wanted:
        if _lost_threads:
            say_once("OpenMP's threads do not survive a fork, so this process uses one; use spawn")
        _this_thread.threads = 1 if _lost_threads else min(wanted, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_this_thread.threads)
        _this_thread.wanted = wanted
    if not lock:
        return kernel(_this_thread.threads, *args)
    with lock:
        return kernel(_this_thread.threads, *args)


@cache
def _start() -> "threading.Lock | None":
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts numba's threads, which resets the OpenMP count torch uses
    torch.set_num_threads(threads)
    # Without OpenMP or TBB, numba aborts on launches from two threads at once.
    return threading.Lock() if numba.threading_layer() == "workqueue" else None


def _after_fork() -> None:
    """GNU OpenMP would wait for ever for the parent's threads, in torch's kernels as in ours, and
    numba kills a child that tries. One thread waits for no other, so it is safe."""
    global _lost_threads
    _start.cache_clear()  # another thread may have held the lock
    try:
        if numba.threading_layer() != "omp":
            return
    except ValueError:  # the parent never started them
        return
    omppool = import_module("numba.np.ufunc.omppool")  # it exists only where OpenMP does
    if omppool.openmp_vendor == "GNU":
        threads = torch.get_num_threads()
        _lost_threads |= max(threads, _this_thread.threads) > 1
        CFUNCTYPE(None, c_int)(omppool.launch_threads)(numba.config.NUMBA_NUM_THREADS)  # adopts us
        torch.set_num_threads(1 if _lost_threads else threads)
        _this_thread.wanted = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

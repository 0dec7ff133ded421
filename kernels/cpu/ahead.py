"""Compiling a job's kernels before it runs, on several cores.

numba compiles one function at a time, mostly in Python. So other processes take a share of the
kernels, and hand them over through the cache on disk. This module is their program too.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..notice import announce_compiling
from .compile import ENTRIES, dry_run, entry_name
from .disk_cache import is_kept, lacks

_MOST_PROCESSES = 4  # each takes about 0.7 GB, and the largest kernel is a quarter of the work

Kernels = list[tuple[Any, tuple[Any, ...]]]  # each with the types of its arguments


@contextmanager
def compiling_only(cores: int) -> Iterator[None]:
    """Within the block no step kernel runs. Those that would have are compiled at its end."""
    asked: dict[Any, tuple[Any, ...]] = {}
    dry_run.asked = asked
    try:
        yield
    finally:
        dry_run.asked = None
    missing = [each for each in asked.items() if is_kept(each[0]) and lacks(*each)]
    if (others := min(cores, len(missing), _MOST_PROCESSES) - 1) > 0:
        _share(missing, others)
    for compiled, types in asked.items():  # also those of a process that failed
        compiled.compile(types)


def _share(kernels: Kernels, others: int) -> None:
    """The others begin at the far end, since neighbours share many of their functions."""
    with TemporaryDirectory() as name, ExitStack() as running:
        folder = Path(name)
        listed = [(entry_name(compiled.py_func), types) for compiled, types in kernels]
        (folder / "kernels").write_bytes(pickle.dumps(listed))
        processes = [running.enter_context(_process(folder)) for _ in range(others)]
        for place, (compiled, types) in enumerate(kernels):
            if _claim(folder, place):
                compiled.compile(types)
            else:
                announce_compiling(compiled.py_func, "CPU")
        for process in processes:
            process.wait()


@contextmanager
def _process(folder: Path) -> Iterator["subprocess.Popen[bytes]"]:
    command = [sys.executable, "-m", __name__, str(folder)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(command, env=environment, **silent) as process:
        try:
            yield process
        finally:
            process.kill()


def _claim(folder: Path, place: int) -> bool:
    try:
        (folder / str(place)).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _take_a_share(folder: Path) -> None:
    listed = pickle.loads((folder / "kernels").read_bytes())
    for place, (name, types) in reversed(list(enumerate(listed))):
        import_module(name[0])
        if _claim(folder, place):
            ENTRIES[name].compile(types)


if __name__ == "__main__":
    _take_a_share(Path(sys.argv[1]))

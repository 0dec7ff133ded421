"""The first wait of a command: all of its kernels compile in one step, under one progress bar."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import torch
from tqdm import tqdm

from .._base.options import Options
from .._run.linears import warm_up_linears
from .._stream.warm_up import AttentionShape, warm_up
from ..kernels.cpu.ahead import compiling_only
from ..kernels.notice import watching_compiles
from .output import note

_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"  # kernels vary: no rate


def compile_kernels(
    settings: Iterable[Options],
    shapes: Iterable[AttentionShape],
    dtype: torch.dtype,
    device: torch.device,
    tokens: int,
) -> None:
    """Prints nothing when every kernel is found on disk."""
    bar = _KernelBar()
    try:
        with watching_compiles(bar.begin), compiling_only(torch.get_num_threads()):
            for options, shape in product(settings, dict.fromkeys(shapes)):
                warm_up(options, shape, dtype, device, tokens)
            warm_up_linears(dtype, device)
        bar.finish()
    finally:
        bar.close()


class _KernelBar:
    """Appears with the first kernel that compiles."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._names: set[str] = set()

    def begin(self, name: str, total: int) -> None:
        if self._bar is None:
            note("compiling kernels; later runs will find them on disk")
            self._bar = tqdm(desc="compiling", total=total, bar_format=_FORMAT)
        self._bar.n = len(self._names - {name})
        self._names.add(name)
        self._bar.set_postfix_str(name)

    def finish(self) -> None:
        """The backend's other kernels were on disk, or the job does without them."""
        if self._bar is not None:
            self._bar.n = self._bar.total = len(self._names)
            self._bar.set_postfix_str("", refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

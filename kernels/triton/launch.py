"""Launches that cost the host little, and binaries that no length or stride can outdate.

Triton's own launch inspects every argument, and compiles anew when an integer becomes 1 or a
multiple of 16. Here a kernel is compiled for stand-ins that have neither property, and the binary
is then called directly. A parameter's annotation says what it is:

    tl.tensor      a tensor on the device, or None. Its dtype and alignment choose the binary
    tl.constexpr   chooses the binary, as do the launch options
    tl.tuple       strides, as int64
    int, float     int32 and float32; say tl.int64 for an integer that can reach 2^31
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from operator import itemgetter
from subprocess import CalledProcessError
from typing import Any

import torch
import triton
import triton.language as tl

from ..notice import announce_compiling, count_kernel

_KINDS = (tl.tensor, tl.constexpr, tl.tuple, tl.int64, int, float)
_ALIGNMENT = 16  # bytes; the one alignment that Triton makes use of
_HOOKS, _NO_HOOKS = triton.knobs.runtime, (None, None, None)  # metadata, on entry and on exit


def entry(unaligned: Collection[str] = ()) -> Callable[[Callable[..., None]], "Entry"]:
    """Takes the place of `triton.jit` on a kernel that the host launches. One binary serves the
    `unaligned` tensors wherever they start, as it must for a caller's views."""
    return partial(Entry, unaligned=unaligned)


def start_driver() -> None:
    """Triton builds its driver from C on first use. This fails early, and with the remedy."""
    if not triton.knobs.runtime.interpret:
        with _needing_a_compiler():
            triton.runtime.driver.active.get_current_device()


@contextmanager
def _needing_a_compiler() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, FileNotFoundError, CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        failed = isinstance(error, CalledProcessError)
        cause = "its build failed, as printed above" if failed else f"it found none ({error})"
        raise ValueError(
            f"Triton needs a C compiler and Python's headers at run time, and {cause}; install "
            "them (apt install gcc python3-dev), set CC to a compiler, or use the slow "
            "backend='reference'"
        ) from error


@dataclass
class _AnyTensor:
    """What Triton asks of a tensor when it compiles."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return 2**40  # on AMD, a tensor under 2 GiB would get 32-bit offsets


class Entry:
    def __init__(self, function: Callable[..., None], unaligned: Collection[str]) -> None:
        self.name, self._function = function.__name__, function
        count_kernel(function)
        self.jit = triton.jit(function, repr=self._announce)
        parameters = signature(function).parameters.values()
        self._names = [parameter.name for parameter in parameters]
        self._kinds = [parameter.annotation for parameter in parameters]
        if not all(kind in _KINDS for kind in self._kinds):
            raise TypeError(f"each parameter of {self.name} needs one of the annotations {_KINDS}")
        self._tensors = [at for at, kind in enumerate(self._kinds) if kind is tl.tensor]
        self._unaligned = {self._names.index(name) for name in unaligned}
        constants = (at for at, kind in enumerate(self._kinds) if kind is tl.constexpr)
        self._constants_of = itemgetter(*constants) if tl.constexpr in self._kinds else len
        self._binaries: dict[tuple[Any, ...], Any] = {}
        self._interpreted = not isinstance(self.jit, triton.JITFunction)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return self.jit[grid] if self._interpreted else partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        values = [*args, *map(options.pop, self._names[len(args) :])]
        facts = [device, self._constants_of(values), *options.values()]
        lowered = values.copy()  # given an address, the launcher asks the driver nothing about it
        for at in self._tensors:
            if (tensor := values[at]) is None:
                facts.append(None)
            else:
                address = lowered[at] = tensor.data_ptr()
                facts.append(tensor.dtype)
                if address % _ALIGNMENT and at not in self._unaligned:
                    facts.append(at)
        if (binary := self._binaries.get(key := tuple(facts))) is None:
            binary = self._binaries[key] = self._compile(values, options)
        stream = driver.get_current_stream(device)
        hooks = _HOOKS.launch_enter_hook  # a profiler's: a chain of them, or a plain function
        if getattr(hooks, "calls", hooks) or not binary.function:  # or it is not yet loaded
            with _needing_a_compiler():  # some releases build a launcher for each kernel
                launch = binary[grid]
            launch(*lowered, stream=stream)
        else:
            binary.run(*grid, stream, binary.function, binary.packed_metadata, *_NO_HOOKS, *lowered)

    def _compile(self, values: list[Any], options: dict[str, Any]) -> Any:
        def stand_in(at: int, value: Any) -> Any:
            kind = self._kinds[at]
            if kind is tl.constexpr or value is None:
                return value
            if kind is tl.tensor:
                return _AnyTensor(value.dtype, 1 if at in self._unaligned else value.data_ptr())
            if kind is tl.tuple:
                return (2**32 + 3,) * len(value)
            return 0.5 if kind is float else 3

        stand_ins = [stand_in(at, value) for at, value in enumerate(values)]
        return self.jit.warmup(*stand_ins, grid=(1,), **options)

    def _announce(self, _: object) -> str:
        """Triton asks for the name when it generates code, and not when it finds that on disk."""
        announce_compiling(self._function, "GPU")
        return self.name

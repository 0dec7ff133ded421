"""The memory that this process really holds, as Linux and the GPU's allocator count it."""

import ctypes
from contextlib import suppress
from pathlib import Path

import torch

from .._base.ram import process_bytes


def rss() -> int:
    with suppress(AttributeError):  # only glibc has it, and holds on to freed memory without it
        ctypes.CDLL(None).malloc_trim(0)
    return process_bytes("VmRSS")


def peak_rss() -> int:
    return process_bytes("VmHWM")


def reset_peak_rss() -> int:
    """Returns the bytes held now."""
    held = rss()
    Path("/proc/self/clear_refs").write_text("5")
    return held


class Peak:
    """The most bytes held since this was made, above what was held then."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host_before: int | None = None
        with suppress(OSError):
            self._host_before = reset_peak_rss()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._device_before = torch.cuda.memory_allocated(device)

    def host_bytes(self) -> int | None:
        """None where the system does not say."""
        return None if self._host_before is None else peak_rss() - self._host_before

    def device_bytes(self) -> int | None:
        """None without a GPU."""
        if self._device.type != "cuda":
            return None
        return torch.cuda.max_memory_allocated(self._device) - self._device_before

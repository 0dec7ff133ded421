"""The memory that this process really holds, as Linux counts it."""

import ctypes
import re
from pathlib import Path


def rss() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would still count
    return _status("VmRSS")


def peak_rss() -> int:
    return _status("VmHWM")


def reset_peak_rss() -> int:
    """Returns the bytes held now."""
    held = rss()
    Path("/proc/self/clear_refs").write_text("5")
    return held


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

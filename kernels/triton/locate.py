import triton
import triton.language as tl
from torch import Tensor

from .common import tuning


def locate(memory: Tensor, address: Tensor) -> None:
    """A launch translates a pinned address, which differs on the device under WSL2 and ROCm."""
    _locate[(1,)](memory, address, **tuning(1))


@triton.jit(do_not_specialize_on_alignment=["address"])
def _locate(memory: tl.tensor, address: tl.tensor) -> None:
    tl.store(address, memory.to(tl.int64))

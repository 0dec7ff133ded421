from torch import Tensor


def locate(memory: Tensor, address: Tensor) -> None:
    """Writes the address at which kernels find `memory` into an int64 scalar on the device."""
    address.fill_(memory.data_ptr())

"""Launches one kernel through Triton's real launcher, and checks what the driver is given."""

import ctypes

import torch
import triton.language as tl

from benchmarks.absent_gpu import launching, watching
from kvstream_torch.kernels.triton.launch import entry

TYPES = (*[ctypes.c_int64] * 4, ctypes.c_int32, ctypes.c_float)  # of the arguments that are passed


def _scale(
    source: tl.tensor,
    absent: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    count: int,
    factor: float,
    BLOCK: tl.constexpr,
):
    lane = tl.arange(0, BLOCK)
    values = tl.load(source + tl.program_id(0) * strides[0] + lane * strides[1], lane < count)
    tl.store(out + lane, values * factor, lane < count)


def main():
    launches = []

    def record(grid, arguments):
        values = [kind.from_address(arguments[at]).value for at, kind in enumerate(TYPES)]
        launches.append((*grid[:3], *values))

    with launching() as libcuda, watching(libcuda, record):
        kernel, data = entry(unaligned=["source"])(_scale), torch.zeros(64)
        for offset, strides, count in ((0, (16, 1), 1), (1, (1, 2**33), 16), (3, (0, -7), 5)):
            source = data[offset:]
            kernel[(3, 2)](source, None, data, strides, count, 0.25, BLOCK=16, num_warps=1)
            passed = source.data_ptr(), data.data_ptr(), *strides, count, 0.25
            assert launches.pop() == (3, 2, 1, *passed)
        assert len(kernel._binaries) == 1
        # What a binary does assume, it is chosen by.
        kernel[(1,)](data, None, data[1:], (1, 1), 1, 1.0, BLOCK=16, num_warps=1)
        kernel[(1,)](data.half(), None, data, (1, 1), 1, 1.0, BLOCK=16, num_warps=1)
        kernel[(1,)](data, None, data, (1, 1), 1, 1.0, BLOCK=32, num_warps=1)
        assert len({binary.hash for binary in kernel._binaries.values()}) == 4


if __name__ == "__main__":
    main()

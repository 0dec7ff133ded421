"""Finding the k lowest of any number of keys, with every lane of one program."""

import triton
import triton.language as tl

from .common import both_sums


@triton.jit
def cut_lowest(
    keys: tl.tensor, count: tl.tensor, k: tl.tensor, bits: int, BLOCK: tl.constexpr
) -> tl.tuple:
    """A cut that leaves the k lowest keys, and the most of those that may equal it.

    Each pass fixes one byte of it from a histogram, until no bin has to be split. Keys are not
    negative, and those wider than `bits`, a multiple of 8, are ignored.
    """
    prefix = tl.zeros((), keys.dtype.element_ty)
    shift = tl.zeros((), tl.int32) + bits
    while shift > 0:
        shift -= 8
        histogram = tl.zeros((256,), tl.int32)
        start = 0
        while start < count:
            index = start + tl.arange(0, BLOCK)
            key = tl.load(keys + index, index < count, 0) >> shift
            running = (index < count) & (key >> 8 == prefix)
            histogram += tl.histogram((key & 255).to(tl.int32), 256, mask=running)
            start += BLOCK
        reached = tl.cumsum(histogram, 0)
        flags = (reached < k).to(tl.int32) + 512 * (reached == k).to(tl.int32)  # two counts in one
        bins, lower = both_sums(flags, tl.where(reached < k, histogram, 0))
        prefix, k = prefix << 8 | bins % 512, k - lower
        if bins >= 512:
            prefix, shift = (prefix << shift) + ((tl.full((), 1, prefix.dtype) << shift) - 1), 0
    return prefix, k


@triton.jit
def among_lowest(key: tl.tensor, valid: tl.tensor, cut: tl.tensor, ties: tl.tensor) -> tl.tuple:
    """Which keys of the next tile are in, the earlier of equals first, and the ties still open."""
    tied = (valid & (key == cut)).to(tl.int32)
    taken = (valid & (key < cut)) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))
    return taken, ties - tl.sum(tied)


@triton.jit
def push(out: tl.tensor, count: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Appends the wanted values to a list of `count`, in order, and returns its new length."""
    flags = wanted.to(tl.int32)
    tl.store(out + count + tl.cumsum(flags, 0) - 1, values, wanted)
    return count + tl.sum(flags)

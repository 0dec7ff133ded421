"""What both passes of the scan do to groups, each warp to one of its own."""

import triton
import triton.language as tl

from .common import GROUP, before_ampere, pointer

WARPS = tl.constexpr(4)  # and so groups at a time
STRETCH = tl.constexpr(16)  # groups to a program
STAGES = tl.constexpr(2)  # of the loop's pipeline


def code_type() -> tl.dtype:
    """float16 holds codes and levels exactly too."""
    return tl.float16 if before_ampere() else tl.int8


@triton.jit
def load_halves(addresses: tl.tensor, channel: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """float32 [groups, 1, channels]: a mean or a deviation from each address."""
    halves = pointer(addresses, tl.float16)[:, None, None] + channel[None, None, :]
    return tl.load(halves, channel[None, None, :] < L.width, 0.0).to(tl.float32)


@triton.jit
def load_codes(sketches: tl.tensor, quads: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """int8 [groups, GROUP, 4 * quads]."""
    quad, lane = quads[None, None, :], tl.arange(0, 16)[None, :, None]
    words = pointer(sketches + 4 * L.width, tl.int32)[:, None, None] + quad * 16 + lane
    packed = tl.load(words, quad < L.width // 4, 0)
    fours = (packed[:, None, :, :] >> 2 * tl.arange(0, 4)[None, :, None, None]) & 0x03030303
    even = tl.join(fours.to(tl.int8), (fours >> 16).to(tl.int8))
    odd = tl.join((fours >> 8).to(tl.int8), (fours >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (sketches.shape[0], GROUP, 4 * quads.shape[0]))

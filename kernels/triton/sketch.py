import triton
import triton.language as tl

from .. import layout
from ..buffers import StoreBuffers
from .codec import decode, key_moments, to_half
from .common import GROUP, digest_address, page_address, pointer, tuning

NO_SKETCH, MINMAX = tl.constexpr(layout.NO_SKETCH), tl.constexpr(layout.MINMAX)


def sketch(store: StoreBuffers, row: int, first: int, count: int) -> None:
    if store.layout.sketch != layout.NO_SKETCH:
        _sketch[(count, store.window.shape[1])](
            store.table[row], first, store.layout, **tuning(8, 255, exact=True)
        )


@triton.jit(do_not_specialize=["first"])
def _sketch(table: tl.tensor, first: int, L: tl.constexpr) -> None:
    sketch_group(table, tl.program_id(1).to(tl.int64), first + tl.program_id(0), L)


@triton.jit
def code_shifts() -> tl.tensor:
    """Where each of a word's 16 channels is."""
    channel = tl.arange(0, 16)
    return 8 * (channel % 4) + 2 * (channel // 4)


@triton.jit
def sketch_group(table: tl.tensor, head: tl.tensor, group: tl.tensor, L: tl.constexpr) -> None:
    cell = tl.arange(0, GROUP)
    pages = page_address(table, head, group * L.group_pages + cell // L.page, cell >= 0, L)
    digest = digest_address(table, head, group, True, L)
    digests = digest + tl.zeros((GROUP,), tl.int64)
    halves = pointer(digest + L.sketch_at, tl.float16)
    for start in range(0, L.width, 64):
        keys = decode(pages, cell % L.page, digests, cell >= 0, start, L, False, 64)
        channel = start + tl.arange(0, 64)[None, :]
        inside = channel < L.width
        if L.sketch == MINMAX:
            paged = tl.reshape(keys, (L.group_pages, L.page, 64))
            lows = halves + tl.arange(0, L.group_pages)[:, None] * 2 * L.width + channel
            tl.store(lows, to_half(tl.min(paged, 1)), inside)
            tl.store(lows + L.width, to_half(tl.max(paged, 1)), inside)
        else:
            page = page_address(table, head, group * L.group_pages, True, L)
            mean, deviation = key_moments(keys, page, digest, start, L)
            tl.store(halves + channel, mean.to(tl.float16), inside)
            tl.store(halves + L.width + channel, deviation.to(tl.float16), inside)
            gap = keys - mean
            codes = (gap >= -deviation).to(tl.int32) + (gap >= 0) + (gap >= deviation)
            packed = tl.sum(tl.reshape(codes, (GROUP, 4, 16)) << code_shifts()[None, None, :], 2)
            chunk = start // 16 + tl.arange(0, 4)[None, :]
            words = pointer(digest + L.sketch_at + 4 * L.width, tl.int32)
            tl.store(words + chunk * GROUP + cell[:, None], packed, chunk < L.width // 16)


@triton.jit
def decode_sketch(sketch: tl.tensor, L: tl.constexpr, BLOCK_W: tl.constexpr) -> tl.tensor:
    """float32 [GROUP, BLOCK_W]: the keys that a two-bit sketch stands for, padded with zeros."""
    channel, chunk = tl.arange(0, BLOCK_W)[None, :], tl.arange(0, BLOCK_W // 16)[None, :]
    header = pointer(sketch, tl.float16) + channel
    mean = tl.load(header, channel < L.width, 0.0).to(tl.float32)
    deviation = tl.load(header + L.width, channel < L.width, 0.0).to(tl.float32)
    words = pointer(sketch + 4 * L.width, tl.int32) + chunk * GROUP + tl.arange(0, GROUP)[:, None]
    packed = tl.load(words, chunk < L.width // 16, 0)
    codes = tl.reshape((packed[:, :, None] >> code_shifts()[None, None, :]) & 3, (GROUP, BLOCK_W))
    return mean + (codes.to(tl.float32) - 1.5) * deviation

import triton
import triton.language as tl

from .. import layout
from ..buffers import StoreBuffers
from .codec import decode, key_moments
from .common import GROUP, digest_address, page_address, pointer, tuning
from .launch import entry

NO_SKETCH = tl.constexpr(layout.NO_SKETCH)


def sketch(store: StoreBuffers, row: int, first: int, count: int) -> None:
    if store.layout.sketch != layout.NO_SKETCH:
        _sketch[(count, store.window.shape[1])](
            store.table[row], first, store.layout, **tuning(8, 255, exact=True)
        )


@entry()
def _sketch(table: tl.tensor, first: int, L: tl.constexpr) -> None:
    sketch_group(table, tl.program_id(1).to(tl.int64), first + tl.program_id(0), L)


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
        page = page_address(table, head, group * L.group_pages, True, L)
        mean, deviation = key_moments(keys, page, digest, start, L)
        tl.store(halves + channel, mean.to(tl.float16), inside)
        tl.store(halves + L.width + channel, deviation.to(tl.float16), inside)
        gap = keys - mean
        codes = (gap >= -deviation).to(tl.int32) + (gap >= 0) + (gap >= deviation)
        shifts = 2 * tl.arange(0, 4)[:, None, None]
        packed = tl.sum(tl.reshape(codes, (4, 16, 64)) << shifts, 0).to(tl.uint8)
        codes_at = pointer(digest + L.sketch_at + 4 * L.width, tl.uint8)
        lane = tl.arange(0, 16)[:, None]
        tl.store(codes_at + channel // 4 * GROUP + 4 * lane + channel % 4, packed, inside)


@triton.jit
def decode_sketch(
    sketch: tl.tensor, L: tl.constexpr, BLOCK_W: tl.constexpr, start: int = 0
) -> tl.tensor:
    """float32 [GROUP, BLOCK_W]: the keys that a two-bit sketch stands for, from channel `start` on,
    padded with zeros."""
    channel = tl.arange(0, BLOCK_W)[None, :] + start
    quad = tl.arange(0, BLOCK_W // 4)[None, :] + start // 4
    header, cell = pointer(sketch, tl.float16) + channel, tl.arange(0, GROUP)[:, None]
    mean = tl.load(header, channel < L.width, 0.0).to(tl.float32)
    deviation = tl.load(header + L.width, channel < L.width, 0.0).to(tl.float32)
    words = pointer(sketch + 4 * L.width, tl.int32) + quad * 16 + cell % 16
    fours = tl.load(words, quad < L.width // 4, 0) >> 2 * (cell // 16)
    codes = (fours[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :]) & 3
    return mean + (tl.reshape(codes, (GROUP, BLOCK_W)).to(tl.float32) - 1.5) * deviation

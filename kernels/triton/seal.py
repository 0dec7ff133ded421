import triton
import triton.language as tl
from torch import Tensor

from ..buffers import StoreBuffers
from .codec import Q4, encode, is_swamped, moments
from .common import GROUP, header_address, page_address, pointer, tuning
from .launch import entry


def seal(store: StoreBuffers, row: int, first: int, kv: Tensor) -> None:
    heads, _, cells, _ = kv.shape
    _seal[(cells // GROUP.value, heads)](
        kv.contiguous(), store.table[row], first, cells, store.layout, **tuning(8, 255, exact=True)
    )


@entry()
def _seal(kv: tl.tensor, table: tl.tensor, first: int, cells: int, L: tl.constexpr) -> None:
    offset, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    keys = kv + (2 * head * cells + offset * GROUP) * L.width
    seal_group(keys, keys + cells * L.width, table, head, first + offset, L)


@triton.jit
def seal_group(
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    head: tl.tensor,
    group: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Quantises one head's GROUP raw keys and values straight into RAM."""
    cell = tl.arange(0, GROUP)
    pages = page_address(table, head, group * L.group_pages + cell // L.page, cell >= 0, L)
    for start in range(0, L.width, 64):
        channel = start + tl.arange(0, 64)[None, :]
        source, inside = cell[:, None] * L.width + channel, channel < L.width
        x = tl.load(keys + source, inside, 0.0).to(tl.float32)
        levelled = None
        if L.header_bytes > 0:
            centre, spread = moments(x)
            if L.key_codec == Q4:
                spread = tl.sqrt_rn(spread).to(tl.float16).to(tl.float32)
            header = pointer(header_address(table, head, group, True, L), tl.float16) + channel
            tl.store(header, centre.to(tl.float16), inside)
            tl.store(header + L.width, spread.to(tl.float16), inside)
            level = tl.div_rn(x - centre, tl.broadcast_to(spread, x.shape))
            if L.key_codec == Q4:
                x = level
            else:
                levelled = is_swamped(x, spread, L.key_codec)
                x = tl.where(levelled, level, x)
        encode(x, pages, cell % L.page, start, L, False, levelled)
        if L.latent == 0:
            x = tl.load(values + source, inside, 0.0).to(tl.float32)
            encode(x, pages, cell % L.page, start, L, True)

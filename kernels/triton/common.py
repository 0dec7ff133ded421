"""Constants and small device functions that the Triton kernels share.

Sizes that follow the pool, the capacity or the number of queries are never constants: one binary
serves them all, so they cannot change the order of a sum. Loops with a run-time bound are `while`
loops or `pipelined` ones, which every supported interpreter runs.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from .. import layout
from ..buffers import Choice

FIRST = tl.constexpr(layout.FIRST)
GROUP = tl.constexpr(layout.GROUP)
RING = tl.constexpr(layout.RING)
WINDOW = tl.constexpr(layout.WINDOW)
LOG2_E = tl.constexpr(layout.LOG2_E)
FP16_MAX = tl.constexpr(layout.FP16_MAX)
LOWEST = tl.constexpr(-3e38)  # stands for minus infinity, and leaves no NaN when subtracted


def power_of_two(least: int) -> int:
    """Triton's own takes ten times as long, which shows in a launch."""
    return 1 << (least - 1).bit_length()


def block_width(shape: layout.Layout) -> int:
    return max(power_of_two(shape.width), layout.SCALE_BLOCK)


def value_width(shape: layout.Layout) -> int:
    return max(power_of_two(shape.latent or shape.width), layout.SCALE_BLOCK)


@cache
def tuning(warps: int, registers: int = 128, exact: bool = False) -> dict[str, int]:
    """Launch options. An `exact` kernel fuses no multiply-add, to write the reference's bits."""
    options = {"num_warps": warps, "enable_fp_fusion": not exact}
    if capability():
        options["maxnreg"] = registers  # left to guess, ptxas spills to reach a round occupancy
    return options


@cache
def capability() -> int | None:
    """An NVIDIA GPU's compute capability, such as 90. None on other GPUs and when interpreted."""
    if triton.knobs.runtime.interpret:
        return None
    target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else None


def before_ampere() -> bool:
    """On those GPUs Triton uses no tensor cores, and cannot multiply int8."""
    return (capability() or 80) < 80


def stages(lookups: int = 0) -> int:
    """For a `pipelined` loop to load two turns ahead, if it finds its addresses by this many loads
    in a row. Asynchronous copies came with Ampere."""
    return 3 + 2 * lookups if (capability() or 0) >= 80 else 1


def _interpreted_range(start: Any, end: Any, step: Any, num_stages: int) -> Iterator[Any]:
    """Triton 3.6's interpreter fails on a `for` whose bound is a tensor."""
    while start < end:
        yield start
        start += step


# Triton loads ahead in a `for` loop with stages, and never in a `while` loop.
pipelined: Any = _interpreted_range if triton.knobs.runtime.interpret else tl.range


def marked_heads(choice: Choice) -> int:
    """The length of `visible`'s head axis: 1 when all KV heads share the caller's selection."""
    return 1 if choice.visible is None else choice.visible.shape[1]


@cache
def dot_type(dtype: torch.dtype) -> tl.dtype:
    """Products run in the input's precision. The interpreter cannot multiply bfloat16."""
    if dtype == torch.bfloat16 and not triton.knobs.runtime.interpret:
        return tl.bfloat16
    return tl.float16 if dtype == torch.float16 else tl.float32


@triton.jit
def sealed_groups(cells: tl.tensor) -> tl.tensor:
    return tl.maximum(cells - FIRST - GROUP, 0) // GROUP


@triton.jit
def window_row(cell: tl.tensor) -> tl.tensor:
    return tl.where(cell < FIRST, cell, (cell - FIRST) % RING + FIRST)


@triton.jit
def window_cell(index: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """The window's cells in order, for a query that sees this many sealed groups."""
    return tl.where(index < FIRST, index, index + groups * GROUP)


@triton.jit
def read_entry(entries: tl.tensor, batch: tl.tensor, tokens: int) -> tl.tuple:
    """The row of a step's entry, and where its counts of cells begin."""
    entries += batch * (tokens + 2)
    return tl.load(entries).to(tl.int64), entries + 1


@triton.jit
def query_cells(counts: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Cells up to and including one of the step's tokens; 0 if it is absent."""
    count = tl.load(counts + token + 1)
    return tl.where(count > tl.load(counts + token), count, 0)


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The hint keeps loads through a computed address 16 bytes wide."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def page_address(
    table: tl.tensor, head: tl.tensor, page: tl.tensor, valid: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Where a page is in RAM. `table` is its row's."""
    group = tl.load(table + 2 * (page // L.group_pages), mask=valid, other=0)
    return group + head * L.ram_bytes + page % L.group_pages * L.page_bytes


@triton.jit
def digest_address(
    table: tl.tensor, head: tl.tensor, group: tl.tensor, valid: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    return tl.load(table + 2 * group + 1, mask=valid, other=0) + head * L.digest_bytes


@triton.jit
def header_address(
    table: tl.tensor, head: tl.tensor, group: tl.tensor, valid: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    if L.sketch_at > 0:
        address = digest_address(table, head, group, valid, L)
    else:
        pages = tl.load(table + 2 * group, mask=valid, other=0)
        address = pages + (head + 1) * L.ram_bytes - L.header_bytes
    return address


@triton.jit
def load_queries(
    q: tl.tensor,
    head_stride: int,
    channel_stride: int,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_G, BLOCK_W]: the query heads of one KV head, padded with zeros."""
    member, channel = tl.arange(0, BLOCK_G)[:, None], tl.arange(0, BLOCK_W)[None, :]
    inside = (member < MEMBERS) & (channel < L.head_dim)
    return tl.load(q + member.to(tl.int64) * head_stride + channel * channel_stride, inside, 0.0)


@triton.jit
def load_window(
    window: tl.tensor,
    cell: tl.tensor,
    valid: tl.tensor,
    L: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tl.tensor:
    """`window` is one head's keys, or its values."""
    channel = tl.arange(0, BLOCK_W)[None, :]
    rows = window + window_row(cell)[:, None] * L.width
    return tl.load(rows + channel, valid[:, None] & (channel < L.width), 0.0)


@triton.jit
def both_sums(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Of two vectors, for which the warps then meet once."""
    return tl.split(tl.sum(tl.join(a, b), 0))


@triton.jit
def clamp(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """A NaN becomes -limit, as on the CPU."""
    return tl.minimum(tl.where(x > -limit, x, -limit), limit)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, for |x| < 2^22: float32 has no fraction left at 1.5 * 2^23."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def capped(logits: tl.tensor, softcap: float, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        ratio = logits / softcap
        grown, square = tl.exp2(tl.minimum(ratio * (2 * LOG2_E), 60.0)), ratio * ratio
        # Near zero the quotient loses its digits, and the series needs few terms.
        series = ((square * (-17 / 315) + 2 / 15) * square - 1 / 3) * square + 1
        logits = tl.where(square < 1 / 16, logits * series, (grown - 1) / (grown + 1) * softcap)
    return logits

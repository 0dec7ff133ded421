"""The priority sample's arithmetic, as `rule` defines it."""

import triton
import triton.language as tl

from .. import rule

DRAWS, MAX_FACTOR = tl.constexpr(rule.DRAWS), tl.constexpr(rule.MAX_FACTOR)
PAGE_STEP, HEAD_STEP = tl.constexpr(rule.PAGE_STEP), tl.constexpr(rule.HEAD_STEP)


@triton.jit
def draw(page: tl.tensor, head: tl.tensor) -> tl.tensor:
    step = ((page + 1) * PAGE_STEP + head * HEAD_STEP) & (DRAWS - 1)
    return (step + 1).to(tl.float32) * (1 / DRAWS)

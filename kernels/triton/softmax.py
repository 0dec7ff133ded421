"""The running softmax that decoding and prefill share. Logits are in base 2."""

import triton
import triton.language as tl

from .common import FP16_MAX, capped


@triton.jit
def weigh(
    products: tl.tensor,
    seen: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    scale: float,
    softcap: float,
    CAPPED: tl.constexpr,
    boosts: tl.tensor = None,
) -> tl.tuple:
    """One step: the weights of [queries, keys] where `seen`, and what shrinks the earlier sums.
    `boosts` [keys] is log2 of the times that each cell counts."""
    logits = capped(products * scale, softcap, CAPPED)
    if boosts is not None:
        logits += boosts[None, :]
    logits = tl.where(seen, logits, float("-inf"))
    higher = tl.maximum(peak, tl.max(logits, 1))
    weights, shrink = tl.exp2(logits - higher[:, None]), tl.exp2(peak - higher)
    return weights, shrink[:, None], higher, mass * shrink + tl.sum(weights, 1)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float16:  # rounding can push a decoded value just out of range
        x = tl.clamp(x, -FP16_MAX, FP16_MAX, tl.PropagateNan.ALL)
    return x.to(dtype)

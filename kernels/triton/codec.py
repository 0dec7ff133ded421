"""Tiles of keys or values, to and from their pages. `pages` is each row's page, as an address."""

import triton
import triton.language as tl

from .. import layout
from .common import FP16_MAX, GROUP, clamp, pointer, rounded

FP16, BF16 = tl.constexpr(layout.FP16), tl.constexpr(layout.BF16)
FP8, INT8, Q4 = tl.constexpr(layout.FP8), tl.constexpr(layout.INT8), tl.constexpr(layout.Q4)
BF16_MAX = tl.constexpr(layout.BF16_MAX)
FP8_MAX = tl.constexpr(layout.FP8_MAX)
MIN_DEVIATION = tl.constexpr(layout.MIN_DEVIATION)
LEVEL_INT8_ABOVE = tl.constexpr(layout.LEVEL_ABOVE[layout.INT8])
LEVEL_FP8_ABOVE = tl.constexpr(layout.LEVEL_ABOVE[layout.FP8])


@triton.jit
def _locate(pages: tl.tensor, cell: tl.tensor, L: tl.constexpr, VALUES: tl.constexpr) -> tl.tuple:
    """The address of each row, and a pointer to its scales."""
    if VALUES:
        rows = pages + L.values_at + cell * L.value_row_bytes
        scales = pages + L.value_scales_at + cell * 2 * L.value_scales
    else:
        rows = pages + cell * L.key_row_bytes
        scales = pages + L.key_scales_at + cell * 2 * L.key_scales
    return rows, scales.to(tl.pointer_type(tl.float16))[:, None]


@triton.jit
def decode(
    pages: tl.tensor,
    cell: tl.tensor,
    headers: tl.tensor,
    valid: tl.tensor,
    start: int,
    L: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, BLOCK], from channel `start` on. Strided that are not valid are zero."""
    CODEC: tl.constexpr = L.value_codec if VALUES else L.key_codec
    ROWS: tl.constexpr = pages.shape[0]
    rows, scales = _locate(pages, cell, L, VALUES)
    channel = start + tl.arange(0, BLOCK)[None, :]
    inside = valid[:, None] & (channel < L.width)
    if CODEC == FP16:
        x = tl.load(pointer(rows, tl.float16)[:, None] + channel, inside, 0.0).to(tl.float32)
    elif CODEC == BF16:
        bits = tl.load(pointer(rows, tl.int16)[:, None] + channel, inside, 0)
        x = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        SPAN: tl.constexpr = 32 if CODEC == Q4 else 64
        if CODEC == Q4:
            byte = start // 2 + tl.arange(0, BLOCK // 2)[None, :]
            present = valid[:, None] & (byte < L.width // 2)
            packed = tl.load(pointer(rows, tl.uint8)[:, None] + byte, present, 0)
            codes = _unrotate(tl.reshape(packed, (ROWS * BLOCK // 32, 16)))
        else:
            whole = tl.load(pointer(rows, tl.int8)[:, None] + channel, inside, 0)
            codes = whole
            if CODEC == FP8:  # e4m3 is a shifted fp16; the type itself needs sm_89
                halves = ((whole.to(tl.int32) << 7) & 0xBF80).to(tl.int16)
                codes = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
        block = start // SPAN + tl.arange(0, BLOCK // SPAN)[None, :]
        scale = tl.load(scales + block, valid[:, None] & (block * SPAN < L.width), 0.0)
        factor = tl.broadcast_to(scale.to(tl.float32)[:, :, None], (ROWS, BLOCK // SPAN, SPAN))
        factor = tl.reshape(factor, (ROWS, BLOCK))
        x = tl.reshape(codes.to(tl.float32), (ROWS, BLOCK)) * factor
        if not VALUES:
            header = pointer(headers, tl.float16)[:, None] + channel
            if CODEC == Q4:
                spread = tl.load(header + L.width, inside, 0.0).to(tl.float32)
                x = x * spread + tl.load(header, inside, 0.0).to(tl.float32)
            elif tl.min(scale.to(tl.int16, bitcast=True).to(tl.int32)) < 0:  # some are levelled
                deviation = tl.load(header + L.width, inside, 0.0).to(tl.float32)
                gap = whole.to(tl.float32) * factor * deviation
                restored = tl.load(header, inside, 0.0).to(tl.float32) - gap
                x = tl.where(factor.to(tl.int32, bitcast=True) < 0, restored, x)
    return x


@triton.jit
def _unrotate(packed: tl.tensor) -> tl.tensor:
    """[n, 16] bytes to [n, 32]. Small integers times +-1 are exact on tensor cores."""
    column = tl.arange(0, 32)[None, :]
    common = tl.arange(0, 16)[:, None] & column
    parity = (common ^ (common >> 1) ^ (common >> 2) ^ (common >> 3)) & 1
    upper = (1 - 2 * parity).to(tl.float16)  # rows 0 to 15 of the Hadamard matrix
    lower = (1 - 2 * (parity ^ (column >> 4))).to(tl.float16)
    low, high = (packed & 15).to(tl.float16) - 8, (packed >> 4).to(tl.float16) - 8
    return tl.dot(high, lower, tl.dot(low, upper))


@triton.jit
def encode(
    x: tl.tensor,
    pages: tl.tensor,
    cell: tl.tensor,
    start: int,
    L: tl.constexpr,
    VALUES: tl.constexpr,
    levelled: tl.tensor = None,
) -> None:
    """Stores float32 [GROUP, 64], the channels from `start` on."""
    CODEC: tl.constexpr = L.value_codec if VALUES else L.key_codec
    rows, scales = _locate(pages, cell, L, VALUES)
    channel = start + tl.arange(0, 64)[None, :]
    inside = channel < L.width
    if CODEC == FP16:
        tl.store(pointer(rows, tl.float16)[:, None] + channel, to_half(x), inside)
    elif CODEC == BF16:
        bits = clamp(x, BF16_MAX).to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(pointer(rows, tl.int16)[:, None] + channel, nearest.to(tl.int16), inside)
    elif CODEC == Q4:
        blocks = _rotate(tl.reshape(x * 0.03125, (2 * GROUP, 32)))
        top, bottom = tl.max(blocks, 1, keep_dims=True), tl.min(blocks, 1, keep_dims=True)
        scale = to_half(tl.where(top >= -bottom, top, bottom) * -0.125)
        codes = tl.minimum(rounded(clamp(_divide(blocks, scale), 8.0)), 7.0).to(tl.int32) + 8
        low, high = tl.split(tl.permute(tl.reshape(codes, (2 * GROUP, 2, 16)), (0, 2, 1)))
        byte, block = start // 2 + tl.arange(0, 32)[None, :], start // 32 + tl.arange(0, 2)[None, :]
        packed = tl.reshape(low | (high << 4), (GROUP, 32)).to(tl.uint8)
        tl.store(pointer(rows, tl.uint8)[:, None] + byte, packed, byte < L.width // 2)
        tl.store(scales + block, tl.reshape(scale, (GROUP, 2)), block < L.width // 32)
    else:
        codes, scale = _scaled(x, CODEC)
        if levelled is not None:
            if CODEC == FP8:
                if levelled:
                    codes, scale = _scaled(x, INT8)
            scale |= (levelled.to(tl.int32) << 15).to(tl.int16)
        tl.store(pointer(rows, tl.int8)[:, None] + channel, codes.to(tl.int8), inside)
        tl.store(scales + start // 64, scale.to(tl.float16, bitcast=True))


@triton.jit
def _scaled(x: tl.tensor, CODEC: tl.constexpr) -> tl.tuple:
    """Codes, and the bits of each row's scale."""
    LIMIT: tl.constexpr = 127.0 if CODEC == INT8 else FP8_MAX
    peak = tl.max(tl.abs(x), 1, keep_dims=True)
    scale = to_half(tl.div_rn(peak, tl.full(peak.shape, LIMIT, tl.float32)))
    scaled = clamp(_divide(x, scale), LIMIT)
    codes = rounded(scaled).to(tl.int32) if CODEC == INT8 else _e4m3(scaled)
    return codes, scale.to(tl.int16, bitcast=True) & 0x7FFF  # a NaN must not set the sign


@triton.jit
def is_swamped(keys: tl.tensor, deviation: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """Whether a block of keys must be levelled."""
    LIMIT: tl.constexpr = LEVEL_INT8_ABOVE if CODEC == INT8 else LEVEL_FP8_ABOVE
    swamped = tl.max(tl.abs(keys), 1, keep_dims=True) > deviation * LIMIT
    return tl.sum(tl.where(deviation > MIN_DEVIATION, tl.where(swamped, 1, -1), 0)) > 0


@triton.jit
def to_half(x: tl.tensor) -> tl.tensor:
    return clamp(x, FP16_MAX).to(tl.float16)


@triton.jit
def moments(keys: tl.tensor) -> tl.tuple:
    """Each channel's mean and deviation over a group, as fp16 holds them: float32 [1, channels]."""
    mean = tl.sum(keys.to(tl.float64), 0, keep_dims=True) * (1 / GROUP)
    mean = to_half(mean.to(tl.float32)).to(tl.float32)
    gap = (keys - mean).to(tl.float64)
    deviation = tl.sqrt(tl.sum(gap * gap, 0, keep_dims=True) * (1 / GROUP)).to(tl.float32)
    return mean, to_half(tl.maximum(deviation, MIN_DEVIATION)).to(tl.float32)


@triton.jit
def _divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    divisor = tl.where(scale == 0, 1.0, scale.to(tl.float32))
    return tl.div_rn(x, tl.broadcast_to(divisor, x.shape))


@triton.jit
def _e4m3(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    magnitude = tl.where(size >= 0.015625, normal, rounded(size * 512).to(tl.int32))
    return magnitude | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def _rotate(x: tl.tensor) -> tl.tensor:
    """Butterflies and not a dot, so that every backend rounds alike."""
    ROWS: tl.constexpr = x.shape[0]
    for _ in tl.static_range(5):
        even, odd = tl.split(tl.reshape(x, (ROWS, 16, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (ROWS, 32))
    return x

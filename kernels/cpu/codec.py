"""One row of keys or values, to and from its stored bytes."""

import numpy as np

from ..layout import (
    BF16,
    BF16_MAX,
    FP8,
    FP8_MAX,
    FP16,
    FP16_MAX,
    FP32,
    INT8,
    LEVEL_ABOVE,
    MIN_DEVIATION,
    Q4,
    Q4_BLOCK,
    SCALE_BLOCK,
    Layout,
)
from .compile import inline
from .half import from_half, half_bits
from .simd import (
    LANES,
    Vec,
    absolute,
    at_least,
    convert,
    evens,
    item,
    larger,
    largest,
    load,
    memory,
    odds,
    rounded,
    smaller,
    splat,
    square_root,
    store,
    total,
    view,
    where,
)
from .vector_math import Array, clamp, zeros

_LEVELLED = 0x8000  # a scale's sign bit
_LEVEL_INT8_ABOVE, _LEVEL_FP8_ABOVE = LEVEL_ABOVE[INT8], LEVEL_ABOVE[FP8]


@inline
def decode_raw(codec: int, address: int, out: Array, row: int) -> None:
    """A row without scales into out[row]."""
    if codec == FP32:
        for at in range(0, out.shape[1], LANES):
            store(out, (row, at), load(memory(address, np.float32), at))
    elif codec == FP16:
        for at in range(0, out.shape[1], LANES):
            store(out, (row, at), from_half(load(memory(address, np.uint16), at)))
    else:
        for at in range(0, out.shape[1], LANES):
            bits = convert(load(memory(address, np.uint16), at), np.int32)
            store(out, (row, at), view(bits << 16, np.float32))


@inline
def write_raw(codec: int, address: int, index: int, value: float) -> None:
    """One value of an output. fp16 saturates, and a NaN stays one."""
    if codec == FP32:
        memory(address, np.float32)[index] = value
    elif value != value:
        memory(address, np.uint16)[index] = 0x7FFF
    elif codec == FP16:
        memory(address, np.uint16)[index] = _saturated_half(value)
    else:
        bits = view(np.float32(value), np.uint32)
        memory(address, np.uint16)[index] = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@inline
def read_scales(address: int, out: Array) -> bool:
    """Fills float32 out[LANES, blocks], and says whether a block is levelled."""
    scales, flat = memory(address, np.uint16), memory(np.int64(out.ctypes.data), np.float32)
    signs = 0
    for block in range(out.shape[1]):
        store(flat, block * LANES, from_half(load(scales, block * LANES)))
        signs |= item(scales, block)  # every row of a group has the same
    return signs & _LEVELLED != 0


@inline
def _decode(codec: int, address: int, scales_address: int, out: Array, row: int) -> None:
    scales, width = memory(scales_address, np.uint16), out.shape[1]
    if codec == INT8:
        for block in range(0, width, SCALE_BLOCK):
            scale = from_half(item(scales, block >> 6))
            for at in range(block, min(block + SCALE_BLOCK, width), LANES):
                codes = convert(load(memory(address, np.int8), at), np.float32)
                store(out, (row, at), codes * scale)
    elif codec == FP8:
        for block in range(0, width, SCALE_BLOCK):
            scale = from_half(item(scales, block >> 6)) * np.float32(256)
            for at in range(block, min(block + SCALE_BLOCK, width), LANES):
                bits = convert(load(memory(address, np.int8), at), np.int16)
                store(out, (row, at), from_half((bits << 7) & -0x4080) * scale)  # e4m3 as fp16
    elif codec == Q4:
        for at in range(0, width, Q4_BLOCK):
            packed = convert(load(memory(address, np.uint8), at >> 1), np.int16)
            low, high = _hadamard((packed & 15) - 8, (packed >> 4) - 8)
            scale = from_half(item(scales, at >> 5))
            store(out, (row, at), convert(low, np.float32) * scale)
            store(out, (row, at + LANES), convert(high, np.float32) * scale)
    else:
        decode_raw(codec, address, out, row)


@inline
def decode_key(layout: Layout, page: int, cell: int, header_at: int, out: Array, row: int) -> None:
    """`page` and `header_at` are addresses."""
    scales = page + layout.key_scales_at + 2 * cell * layout.key_scales
    address, header = page + cell * layout.key_row_bytes, memory(header_at, np.uint16)
    _decode(layout.key_codec, address, scales, out, row)
    if layout.key_codec == Q4:
        for at in range(0, layout.width, LANES):
            centre, spread = read_header(header, layout.width, at)
            store(out, (row, at), load(out, (row, at)) * spread + centre)
        return
    for block in range(layout.key_scales):
        scale = item(memory(scales, np.uint16), block)
        if scale & _LEVELLED:
            for at in range(block << 6, min((block + 1) << 6, layout.width), LANES):
                mean, deviation = read_header(header, layout.width, at)
                codes = convert(load(memory(address, np.int8), at), np.float32)
                store(out, (row, at), mean - codes * from_half(scale) * deviation)


@inline
def read_header(header: Array, width: int, at: int) -> tuple[Vec, Vec]:
    return from_half(load(header, at)), from_half(load(header, width + at))


@inline
def decode_value(layout: Layout, page: int, cell: int, out: Array, row: int) -> None:
    scales = page + layout.value_scales_at + 2 * cell * layout.value_scales
    address = page + layout.values_at + cell * layout.value_row_bytes
    _decode(layout.value_codec, address, scales, out, row)


@inline
def encode(codec: int, rows: Array, row: int, address: int, scales: Array, levelled: int) -> None:
    """`levelled` has a bit for each block of INT8 or FP8 that has been."""
    width = rows.shape[1]
    if codec == FP16:
        for at in range(0, width, LANES):
            store(memory(address, np.uint16), at, to_half(load(rows, (row, at))))
    elif codec == BF16:
        for at in range(0, width, LANES):
            bits = view(clamp(load(rows, (row, at)), BF16_MAX), np.int32)
            nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            store(memory(address, np.uint16), at, convert(nearest, np.uint16))
    elif codec == Q4:
        for at in range(0, width, Q4_BLOCK):
            low, high = _hadamard(load(rows, (row, at)) / 32, load(rows, (row, at + LANES)) / 32)
            top, depth = largest(larger(low, high)), largest(larger(low * -1, high * -1))
            scale = _put_scale(scales, at >> 5, (top if top >= depth else -depth) / np.float32(-8))
            packed = _nibbles(low / scale) | (_nibbles(high / scale) << 4)
            store(memory(address, np.uint8), at >> 1, convert(packed, np.uint8))
    else:
        for block in range(0, width, SCALE_BLOCK):
            marked = levelled >> (block >> 6) & 1
            _encode_block(INT8 if marked else codec, rows, row, block, address, scales)
            scales[block >> 6] |= marked * _LEVELLED


@inline
def _encode_block(
    codec: int, rows: Array, row: int, block: int, address: int, scales: Array
) -> None:
    """The INT8 or FP8 codes under one scale, from channel `block` on."""
    limit = np.float32(127 if codec == INT8 else FP8_MAX)
    scale = _put_scale(scales, block >> 6, _peak(rows, row, block) / limit)
    for at in range(block, min(block + SCALE_BLOCK, rows.shape[1]), LANES):
        x = clamp(load(rows, (row, at)) / scale, limit)
        codes = convert(rounded(x), np.int32) if codec == INT8 else _e4m3(x)
        store(memory(address, np.uint8), at, convert(codes, np.uint8))


@inline
def _peak(rows: Array, row: int, block: int) -> float:
    peak = zeros()
    for at in range(block, min(block + SCALE_BLOCK, rows.shape[1]), LANES):
        peak = larger(absolute(load(rows, (row, at))), peak)
    return largest(peak)


@inline
def is_swamped(codec: int, keys: Array, block: int, header: Array) -> bool:
    """Whether a group's block of keys must be levelled, given its moments."""
    limit = _LEVEL_INT8_ABOVE if codec == INT8 else _LEVEL_FP8_ABOVE
    votes = zeros()
    for row in range(len(keys)):
        peak = _peak(keys, row, block)
        for at in range(block, min(block + SCALE_BLOCK, keys.shape[1]), LANES):
            _, deviation = read_header(header, keys.shape[1], at)
            vote = where(at_least(deviation * limit, peak), zeros() - 1, 1)
            votes = votes + where(at_least(deviation * -1, -MIN_DEVIATION), zeros(), vote)
    return total(votes) > 0


@inline
def to_half(x: Vec) -> Vec:
    return half_bits(clamp(x, FP16_MAX))


@inline
def moments(keys: Array, at: int) -> tuple[Vec, Vec]:
    """Mean and deviation of 16 channels over all rows, as fp16 holds them."""
    sums = splat(0, np.float64)
    for row in range(len(keys)):
        sums = sums + convert(load(keys, (row, at)), np.float64)
    mean = from_half(to_half(convert(sums / len(keys), np.float32)))
    sums = splat(0, np.float64)
    for row in range(len(keys)):
        gap = convert(load(keys, (row, at)) - mean, np.float64)
        sums = sums + gap * gap
    deviation = convert(square_root(sums / len(keys)), np.float32)
    return mean, from_half(to_half(larger(deviation, MIN_DEVIATION)))


@inline
def _put_scale(scales: Array, index: int, scale: float) -> float:
    """Stores the scale, and returns what to divide by."""
    scales[index] = _saturated_half(scale)
    stored = from_half(scales[index])
    return stored if stored != 0 else np.float32(1)


@inline
def _saturated_half(value: float) -> int:
    return half_bits(np.float32(min(max(value, -FP16_MAX), FP16_MAX)))


@inline
def _nibbles(x: Vec) -> Vec:
    return convert(rounded(smaller(larger(x, -8.0), 7.0)), np.int32) + 8


@inline
def _e4m3(x: Vec) -> Vec:
    size = absolute(x)
    bits = view(size, np.int32)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = convert(rounded(size * 512), np.int32)
    magnitude = subnormal + (normal - subnormal) * at_least(size, 2.0**-6)
    return magnitude | ((view(x, np.int32) >> 24) & 0x80)


@inline
def _hadamard(low: Vec, high: Vec) -> tuple[Vec, Vec]:
    for _ in range(5):
        even, odd = evens(low, high), odds(low, high)
        low, high = even + odd, even - odd
    return low, high

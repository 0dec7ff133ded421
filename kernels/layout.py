"""Where every byte lives. All three backends read these definitions; torch is not needed.

A sequence's cells are, in order: FIRST raw cells, sealed groups of GROUP cells, and a raw recent
part of 64 to 127 cells. The raw cells form the window.
"""

from math import gcd
from typing import NamedTuple

FIRST = 16  # leading cells, which are never sealed
GROUP = 64  # cells sealed at once
RING = 3 * GROUP  # newest raw cells kept: the recent part, and enough before it to roll back
WINDOW = FIRST + RING
MAX_QUERIES = 16  # a longer input is prefill
HISTORY = 64  # selections remembered, one bit for each in a page's int64
COVERAGE_UNIT = 2**20  # a share of 1, in the integers that coverage is summed in

# Codecs: how one row of keys or values is stored. FP32 occurs only in the window.
FP32, FP16, BF16, FP8, INT8, Q4 = range(6)
_BITS = {FP16: 16, BF16: 16, FP8: 8, INT8: 8, Q4: 4}
SCALE_BLOCK = 64  # values under one fp16 scale, for FP8 and INT8
Q4_BLOCK = 32  # values under one fp16 scale and one Hadamard rotation
# A row's scale follows its largest channel. Where that is over this many deviations for most of a
# group's block of keys, as under a large bias, the block is levelled: it stores int8 codes of
# (key - mean) / deviation, and sets the sign bit of its scales. Both limits are about where the
# codec would fall behind a smaller format.
LEVEL_ABOVE = {INT8: 32.0, FP8: 8.0}

FORMATS = {  # name: (key codec, value codec)
    "int8": (INT8, INT8),
    "fp16": (FP16, FP16),
    "bf16": (BF16, BF16),
    "fp8": (FP8, FP8),
    "q4": (Q4, Q4),
    "k8v4": (INT8, Q4),
}

NO_SKETCH, TWO_BIT = range(2)
SELECTORS = {"sketch": TWO_BIT}

# The sketch of a key is its gap from the group's mean key, in 32 codes of two bits for each block
# of 64 channels. Gaps are rotated first, so that a key which stands out is not clipped.
#
# Most blocks code half of their channels: those with the most variance times mean square, since
# queries tend to be large where keys are. With a = rotated((q * gains)[that half]),
#
#     q . key  ~  q . mean + scale * a . (codes - 1.5)
#
# Without rotary positions, no half may stand out. In such a flat block the high bits are the signs
# of the first half, and the low bits those of the second. With b for the second half, that adds
#
#     scale * (2 b - a) . (low bits - 0.5)
PLAN_BLOCK, CODED_BLOCK = 64, 32  # channels, and their codes
FLAT_RATIO = 2  # flat: the better half has less than so many times the other's variance
WHOLE_CODES, LOW_BITS = 0x03030303, 0x01010101  # masks for four of a cell's codes, in a word
# A group's plan has a number for each channel, in the lowest bits of its mean: 0 if it is not
# coded, and else 1, 2 or 3 for a gain of 1, 16 or 256. Gaps are divided by their gains, or rotation
# would spread the error of a few very wide channels over all the others.
PLAN_BITS, GAIN_OCTAVES = 0b11, 4
# The deviations that get a gain: 8 and 128 times the geometric mean of the coded ones that vary.
WIDE, WIDER = 3 << 10, 7 << 10  # in the bits of an fp16, which follow its logarithm
CONSTANT = 1 << 10  # MIN_DEVIATION, likewise
RUN = 16  # groups that are planned by the first of them, so that a scan seldom rotates its queries
FLIPS = 0x28AED2A6  # a bit for each coded channel of a block: whether its sign flips first
STEPS = 32  # to a gap's root mean square; it is rounded to these before it is rotated
# A cell's scale would make the coded part exact for a query along it, the query that looks for it.
# It is then raised so that the coded part has the whole gap's length. With less, a key that stands
# out in all channels alike seems light, and is left to the sample. With more, the noise grows.
# Signs are noisier than two bits, so their part is divided by SIGN_WEIGHT.
SIGN_WEIGHT = 1.25
# A scale takes one byte: a float32's exponent and three more bits, from 2^-18 to 2^14.
SCALE_SHIFT, LOWEST_SCALE = 20, (127 - 18) * 8

FP16_MAX = 65504.0
BF16_MAX = 3.3895313892515355e38
FP8_MAX = 448.0
MIN_DEVIATION = 2.0**-14  # the smallest normal fp16; keeps a constant channel divisible
LOG2_E = 1.4426950408889634  # kernels keep logits in base 2

# What a kernel refused to do, left in PositionBuffers.faults for the next synchronisation.
FULL, BAD_INDEX = 1, 2


class Layout(NamedTuple):
    """Byte offsets within a page, and within what one head's group has in RAM and on the device.

    page:             key rows | value rows | key scales | value scales
    latent page:      key rows | key scales. A value is the start of its key, so the values' offsets
                      name the keys' bytes
    header:           q4 keys' centre and spread, or int8 and fp8 keys' mean and deviation, fp16
                      [2, width]
    in RAM:           pages | header, unless it is q4's. Only a levelled block reads it there
    digest (device):  q4's header | sketch
    TWO_BIT sketch:   mean, fp16 [width] | scales, uint8 [GROUP] | codes, int32 [coded / 4, 16]

    Codes lie in quads of four neighbours, 64 bytes each. Word i of a quad has code j of cell
    16s + i at bit 8j + 2s: one mask leaves a cell's four codes in four bytes, as integer
    dot-product instructions want them.
    """

    head_dim: int
    width: int  # head_dim, padded with zeros to whole vectors
    latent: int  # how many of a key's first channels are its value; 0 if values are stored
    value_dim: int
    page: int
    group_pages: int
    key_codec: int
    value_codec: int
    key_row_bytes: int
    value_row_bytes: int
    key_scales: int  # per row
    value_scales: int
    values_at: int
    key_scales_at: int
    value_scales_at: int
    page_bytes: int
    header_bytes: int  # decoding needs them, so they are saved with the pages
    ram_bytes: int
    sketch: int
    sketch_at: int
    sketch_scales_at: int  # within the sketch
    sketch_codes_at: int
    coded: int  # a cell's codes
    rotation: int  # how many of those mix
    digest_bytes: int


def make_layout(
    head_dim: int, format: str, page: int, selector: str | None, latent: int = 0
) -> Layout:
    codecs = FORMATS[format][:1] * 2 if latent else FORMATS[format]
    width = round_up(head_dim, Q4_BLOCK if Q4 in codecs else 16)
    key_row, value_row = (width * _BITS[codec] // 8 for codec in codecs)
    key_scales, value_scales = (_scales_per_row(codec, width) for codec in codecs)
    values_at = 0 if latent else page * key_row
    key_scales_at = values_at + page * value_row
    value_scales_at = key_scales_at + (0 if latent else 2 * page * key_scales)
    sketch = SELECTORS[selector] if selector else NO_SKETCH
    header_bytes = 4 * width if key_scales else 0
    page_bytes = round_up(value_scales_at + 2 * page * value_scales, 16)
    sketch_at = header_bytes if codecs[0] == Q4 else 0
    coded, sketch_codes_at = round_up(width // 2, 16), 2 * width + GROUP
    sketch_bytes = sketch_codes_at + GROUP * coded // 4 if sketch == TWO_BIT else 0
    return Layout(
        head_dim=head_dim,
        width=width,
        latent=latent,
        value_dim=latent or head_dim,
        page=page,
        group_pages=GROUP // page,
        key_codec=codecs[0],
        value_codec=codecs[1],
        key_row_bytes=key_row,
        value_row_bytes=value_row,
        key_scales=key_scales,
        value_scales=value_scales,
        values_at=values_at,
        key_scales_at=key_scales_at,
        value_scales_at=value_scales_at,
        page_bytes=page_bytes,
        header_bytes=header_bytes,
        ram_bytes=GROUP // page * page_bytes + header_bytes - sketch_at,
        sketch=sketch,
        sketch_at=sketch_at,
        sketch_scales_at=2 * width,
        sketch_codes_at=sketch_codes_at,
        coded=coded,
        rotation=gcd(coded, CODED_BLOCK),
        digest_bytes=sketch_at + sketch_bytes,
    )


def _scales_per_row(codec: int, width: int) -> int:
    if codec in (FP16, BF16):
        return 0
    return -(-width // (Q4_BLOCK if codec == Q4 else SCALE_BLOCK))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def sealed_groups(cells: int) -> int:
    """How many groups a sequence of this many cells has sealed."""
    return max(cells - FIRST - GROUP, 0) // GROUP


def first_recent(cells: int) -> int:
    """The cell at which the recent part begins."""
    return FIRST + sealed_groups(cells) * GROUP


def window_row(cell: int) -> int:
    return cell if cell < FIRST else FIRST + (cell - FIRST) % RING

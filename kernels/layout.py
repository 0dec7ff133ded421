"""Where every byte lives. All three backends read these definitions; torch is not needed.

A sequence's cells are, in order: FIRST raw cells, sealed groups of GROUP cells, and a raw recent
part of 64 to 127 cells. The raw cells form the window.
"""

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

FP16_MAX = 65504.0
BF16_MAX = 3.3895313892515355e38
FP8_MAX = 448.0
MIN_DEVIATION = 2.0**-14  # the smallest normal fp16; keeps a constant channel divisible
LOG2_E = 1.4426950408889634  # kernels keep logits in base 2

# What a kernel refused to do, left in PositionBuffers.faults for the next synchronisation.
FULL, BAD_INDEX = 1, 2


class Layout(NamedTuple):
    """Byte offsets within a page, and within the digest of one head's group.

    page (RAM):       key rows | value rows | key scales | value scales
    latent page:      key rows | key scales. A value is the start of its key, so the values' offsets
                      name the keys' bytes
    digest (device):  header | sketch
    header:           q4 keys' centre and spread, or int8 and fp8 keys' mean and deviation, fp16
                      [2, width]. The latter is also the start of a TWO_BIT sketch
    TWO_BIT sketch:   mean and deviation, fp16 [2, width] | codes, int32 [width / 4, 16]

    Codes lie in quads of four neighbouring channels, 64 bytes each, so a scan can read some quads
    alone. Word i of a quad has channel j of cell 16s + i at bit 8j + 2s: one mask leaves a cell's
    four channels in four bytes, as integer dot-product instructions want them.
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
    sketch: int
    sketch_at: int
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
    sketch_at = 0 if sketch == TWO_BIT and codecs[0] in LEVEL_ABOVE else header_bytes
    sketch_bytes = 4 * width + GROUP * width // 4 if sketch == TWO_BIT else 0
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
        page_bytes=round_up(value_scales_at + 2 * page * value_scales, 16),
        header_bytes=header_bytes,
        sketch=sketch,
        sketch_at=sketch_at,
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

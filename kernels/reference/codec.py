"""The page formats. The other backends write these same bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layout import (
    BF16,
    BF16_MAX,
    FP8,
    FP8_MAX,
    FP16,
    FP16_MAX,
    GROUP,
    INT8,
    LEVEL_ABOVE,
    MIN_DEVIATION,
    Q4,
    Q4_BLOCK,
    SCALE_BLOCK,
    Layout,
)


def to_half(x: Tensor) -> Tensor:
    return x.clamp(-FP16_MAX, FP16_MAX).half()


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts decoded values, which rounding can have pushed just past the dtype's range."""
    return to_half(x) if dtype == torch.float16 else x.to(dtype)


def moments(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and deviation over [..., cells, width], as fp16 holds them.

    Sums are float64, so that the order in which a backend adds does not show.
    """
    mean = to_half(keys.double().mean(-2, keepdim=True).float()).float()
    deviation = (keys - mean).double().square().mean(-2, keepdim=True).sqrt().float()
    return mean, to_half(deviation.clamp(min=MIN_DEVIATION)).float()


def encode_groups(layout: Layout, kv: Tensor) -> tuple[Tensor, Tensor]:
    """[2, n, GROUP, width] to pages [n, group_pages, page_bytes] and headers [n, header_bytes]."""
    keys, values = kv.float()
    header = keys[:, :0]
    if layout.key_codec == Q4:
        # The centre removes a bias. The spread goes half way to equal channels: all the way
        # would put the error where the keys vary most, and queries tend to be large there.
        centre, deviation = moments(keys)
        spread = deviation.double().sqrt().float().half().float()  # float32 sqrt can be 1 ulp off
        header = torch.cat([centre, spread], 1)
        key_rows, key_scales = _encode((keys - centre) / spread, Q4)
    else:
        key_rows, key_scales = _encode(keys, layout.key_codec)
    if layout.key_codec in LEVEL_ABOVE:
        mean, deviation = moments(keys)
        header = torch.cat([mean, deviation], 1)
        levelled = _swamped(keys, deviation, LEVEL_ABOVE[layout.key_codec])
        codes, scales = _encode((keys - mean) / deviation, INT8)
        key_rows = codes.where(_per_channel(levelled, layout.width), key_rows.view(torch.int8))
        key_scales = (-scales).where(levelled[..., None], key_scales)
    parts = [key_rows, key_scales]
    if not layout.latent:
        value_rows, value_scales = _encode(values, layout.value_codec)
        parts = [key_rows, value_rows, key_scales, value_scales]
    parts = [part for part in parts if part.numel()]
    shape = (len(keys), layout.group_pages, -1)
    pages = torch.cat([part.reshape(shape).view(torch.uint8) for part in parts], -1)
    pages = pad(pages, (0, layout.page_bytes - pages.shape[-1]))
    return pages, header.half().flatten(1).view(torch.uint8)


def _swamped(keys: Tensor, deviation: Tensor, limit: float) -> Tensor:
    """bool [n, 1, blocks]: whether most keys of a block are that far below their row's peak.

    Channels that do not vary have no say: those are padding, or hold a NaN.
    """
    peaks, deviation = _blocks(keys).abs().amax(-1, keepdim=True), _blocks(deviation)
    varies = deviation > MIN_DEVIATION
    swamped = (varies & (peaks > limit * deviation)).sum((1, 3))[:, None]
    return 2 * swamped > GROUP * varies.sum(-1)


def decode_pages(layout: Layout, pages: Tensor, headers: Tensor, peek: bool = True) -> Tensor:
    """Pages [n, page_bytes] and their groups' headers to float32 [2, n, page, width].

    `peek` first looks whether any block is levelled. That saves work, but waits for a GPU.
    """

    def part(start: int, row_bytes: int) -> Tensor:
        rows = pages[:, start : start + layout.page * row_bytes]
        return rows.reshape(len(pages), layout.page, row_bytes)

    rows, scales = part(0, layout.key_row_bytes), part(layout.key_scales_at, 2 * layout.key_scales)
    keys = _decode(rows, scales, layout.key_codec)
    if layout.key_codec == Q4:
        centre, spread = _header(headers)
        keys = keys * spread + centre
    elif layout.key_codec in LEVEL_ABOVE and (not peek or (scales.view(torch.int16) < 0).any()):
        levelled, (mean, deviation) = scales.view(torch.int16) < 0, _header(headers)
        restored = mean - _decode(rows, scales, INT8) * deviation  # the scales are negative
        keys = restored.where(_per_channel(levelled, layout.width), keys)
    if layout.latent:
        return keys.expand(2, -1, -1, -1)
    values = _decode(
        part(layout.values_at, layout.value_row_bytes),
        part(layout.value_scales_at, 2 * layout.value_scales),
        layout.value_codec,
    )
    return torch.stack([keys, values])


def _header(headers: Tensor) -> Tensor:
    """float32 [2, n, 1, width]."""
    halves = headers[:, None].view(torch.half)
    return torch.stack(halves.float().chunk(2, -1))


def _blocks(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[-1] % SCALE_BLOCK)).unflatten(-1, (-1, SCALE_BLOCK))


def _per_channel(per_block: Tensor, width: int) -> Tensor:
    return per_block.repeat_interleave(SCALE_BLOCK, -1)[..., :width]


def _encode(x: Tensor, codec: int) -> tuple[Tensor, Tensor]:
    """Strided of codes, and their fp16 scales."""
    if codec == FP16:
        return to_half(x), x[..., :0]
    if codec == BF16:
        return x.clamp(-BF16_MAX, BF16_MAX).bfloat16(), x[..., :0]
    if codec == Q4:
        blocks = _hadamard(x.unflatten(-1, (-1, Q4_BLOCK)) / Q4_BLOCK)
        low, high = blocks.aminmax(dim=-1, keepdim=True)
        scales = to_half(torch.where(high >= -low, high, low) / -8)  # the extreme becomes -8
        codes = (_divide(blocks, scales).clamp(-8, 7).round() + 8).to(torch.uint8)
        return codes[..., :16] | codes[..., 16:] << 4, scales
    limit = 127.0 if codec == INT8 else FP8_MAX
    blocks = _blocks(x)
    scales = to_half(blocks.abs().amax(-1, keepdim=True) / limit)
    codes = _divide(blocks, scales).clamp(-limit, limit).flatten(-2)[..., : x.shape[-1]]
    return codes.round().to(torch.int8) if codec == INT8 else codes.to(torch.float8_e4m3fn), scales


def _decode(rows: Tensor, scales: Tensor, codec: int) -> Tensor:
    if codec in (FP16, BF16):
        return rows.view(torch.half if codec == FP16 else torch.bfloat16).float()
    scales = scales.view(torch.half).float()
    if codec == Q4:
        packed = rows.unflatten(-1, (-1, 16))
        codes = torch.cat([packed & 15, packed >> 4], -1).float() - 8
        return (_hadamard(codes) * scales[..., None]).flatten(-2)
    if codec == FP8:  # e4m3 is a shifted fp16; not every device has the type itself
        bits = rows.to(torch.int16)
        codes = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).view(torch.half).float() * 256
    else:
        codes = rows.view(torch.int8).float()
    return codes * _per_channel(scales, codes.shape[-1])


def _divide(blocks: Tensor, scales: Tensor) -> Tensor:
    return blocks / torch.where(scales == 0, 1, scales).float()


def _hadamard(x: Tensor) -> Tensor:
    """The unnormalised transform of 32 values; applied twice, it multiplies by 32."""
    for _ in range(5):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], -1)
    return x

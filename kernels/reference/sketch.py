import torch
from torch import Tensor

from ..buffers import SealedGroup, StoreBuffers
from ..layout import (
    CODED_BLOCK,
    CONSTANT,
    FLIPS,
    GAIN_OCTAVES,
    GROUP,
    LOWEST_SCALE,
    NO_SKETCH,
    PLAN_BITS,
    PLAN_BLOCK,
    RUN,
    SCALE_SHIFT,
    STEPS,
    WIDE,
    WIDER,
    Layout,
)
from .codec import decode_pages, moments
from .select import highest

_SHIFTS = 2 * torch.arange(4)  # of cells 0 to 15, 16 to 31 and so on, within a byte


def sketch(store: StoreBuffers, row: int, first: int, count: int) -> None:
    """Summarises the stored keys of `count` groups, so that a saved cache needs no sketch."""
    layout, groups = store.layout, store.groups[row]
    if layout.sketch == NO_SKETCH:
        return
    for index in range(first, first + count):
        keys, plan = _keys(layout, groups[index]), _plan(layout, groups[index - index % RUN])
        mean = (moments(keys)[0].half().view(torch.int16) & ~PLAN_BITS | plan).view(torch.half)
        scales, codes = _encode(layout, keys - mean.float(), mean)
        cells = codes.reshape(len(keys), 4, 16, -1, 4)
        packed = (cells << _SHIFTS[:, None, None, None]).sum(1).to(torch.uint8)
        parts = [mean, scales, packed.transpose(1, 2)]
        parts = [part.flatten().view(torch.uint8).view(len(keys), -1) for part in parts]
        groups[index].digest[:, layout.sketch_at :] = torch.cat(parts, 1)


def _keys(layout: Layout, group: SealedGroup) -> Tensor:
    headers = group.header.cpu().repeat_interleave(layout.group_pages, 0)
    keys = decode_pages(layout, group.pages.flatten(0, 1), headers)[0]
    return keys.reshape(-1, GROUP, layout.width)


def _plan(layout: Layout, group: SealedGroup) -> Tensor:
    """int16 [H, 1, width]."""
    mean, deviation = moments(_keys(layout, group))
    blocks = (deviation.square() * (deviation.square() + mean.square())).split(PLAN_BLOCK, -1)
    counts = [min(left, CODED_BLOCK) for left in range(layout.coded, 0, -CODED_BLOCK)]
    coded = torch.cat([highest(*pair) for pair in zip(blocks, counts, strict=True)], -1)
    logs = deviation.half().view(torch.int16).int()
    varying = coded & (logs > CONSTANT)
    count = varying.sum(-1, keepdim=True)
    excess = logs * count - (logs * varying).sum(-1, keepdim=True)
    return (coded * (1 + (excess > WIDE * count).int() + (excess > WIDER * count))).short()


def _read_plan(layout: Layout, mean: Tensor) -> tuple[Tensor, Tensor]:
    """The coded channels [..., coded], and every channel's gain [..., width]."""
    plan = mean.view(torch.int16) & PLAN_BITS
    channels = (plan == 0).to(torch.uint8).argsort(stable=True)[..., : layout.coded]
    return channels, 1 << GAIN_OCTAVES * (plan - 1).clamp(min=0)


def _encode(layout: Layout, gaps: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """The scales [H, GROUP, 1] and the codes [H, GROUP, coded] of gaps [H, GROUP, width].

    The gaps are first rounded to whole steps, which makes every later sum exact in any order.
    """
    channels, gains = _read_plan(layout, mean)
    gaps = gaps / gains
    kept = gaps.take_along_dim(channels, -1)
    energy, whole_energy = (x.double().square().sum(-1, keepdim=True) for x in (kept, gaps))
    step = (energy / layout.coded).sqrt().float().clamp(min=1e-30) * (1 / STEPS)
    spread = (kept / step).round() @ _rotation(layout, gaps.device)
    # A step of one deviation is within 1% of the best 2-bit quantiser of a Gaussian.
    far = spread * spread >= STEPS**2 * layout.rotation
    codes = torch.where(spread >= 0, 2 + far.int(), 1 - far.int())
    overlap = (spread * (codes - 1.5)).sum(-1, keepdim=True).clamp(min=1)
    stood_for = (energy * whole_energy).sqrt()
    scales = (stood_for / (overlap.double() * step)).float()
    nearest = (scales.view(torch.int32) + (1 << SCALE_SHIFT - 1)) >> SCALE_SHIFT
    return (nearest - LOWEST_SCALE).clamp(0, 255).to(torch.uint8), codes


def _rotation(layout: Layout, device: torch.device) -> Tensor:
    """[coded, coded] of 0, 1 and -1: each block of channels has some signs flipped, and then gets
    the Hadamard transform. It multiplies lengths by the root of the block's size."""
    block = torch.ones(1, 1, device=device)
    while len(block) < layout.rotation:
        block = torch.cat([torch.cat([block, block], 1), torch.cat([block, -block], 1)])
    flips = FLIPS >> torch.arange(layout.coded, device=device)[:, None] % CODED_BLOCK & 1
    return (1 - 2 * flips) * torch.block_diag(*[block] * (layout.coded // layout.rotation))


def sketched_logits(layout: Layout, q: Tensor, sketches: Tensor, rounded: bool = False) -> Tensor:
    """[H, n, pages, page], for q [H, n, width] and sketches [H, groups, bytes].

    `rounded` takes the rotated queries to int8, as the kernels do that multiply integers.
    """
    sizes = [2 * layout.width, GROUP, GROUP * layout.coded // 4]
    mean, scales, packed = sketches.split(sizes, -1)
    mean, scales = mean[:, :, None].view(torch.half), scales[:, :, None].int() + LOWEST_SCALE
    packed = packed.unflatten(-1, (-1, 16, 4)).mT.flatten(-3, -2)
    codes = (packed[..., None, :] >> _SHIFTS.to(packed)[:, None] & 3).flatten(-2)
    channels, gains = _read_plan(layout, mean)
    slopes = (q[:, None] * gains).take_along_dim(channels, -1) @ _rotation(layout, q.device)
    if rounded:  # [H, groups, n, coded]
        unit = slopes.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        slopes = (slopes / unit).round() * unit
    gaps = slopes @ (codes - 1.5) * (scales << SCALE_SHIFT).view(torch.float32)
    logits = gaps + q[:, None] @ mean.float().mT
    return logits.transpose(1, 2).reshape(*q.shape[:2], -1, layout.page)

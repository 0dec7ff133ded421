import torch
from torch import Tensor

from ..buffers import SealedGroup, StoreBuffers
from ..layout import (
    CODED_BLOCK,
    CONSTANT,
    FLAT_RATIO,
    FLIPS,
    GAIN_OCTAVES,
    GROUP,
    LOWEST_SCALE,
    NO_SKETCH,
    PLAN_BITS,
    PLAN_BLOCK,
    RUN,
    SCALE_SHIFT,
    SIGN_WEIGHT,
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
        scales, codes = _encode(layout, keys - mean.float(), plan)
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
    blocks = mean.split(PLAN_BLOCK, -1), deviation.square().split(PLAN_BLOCK, -1)
    codes_left = range(layout.coded, 0, -CODED_BLOCK)
    coded = torch.cat(list(map(_coded_channels, *blocks, codes_left)), -1)
    logs = deviation.half().view(torch.int16).int()
    varying = coded & (logs > CONSTANT)
    count = varying.sum(-1, keepdim=True)
    excess = logs * count - (logs * varying).sum(-1, keepdim=True)
    return (coded * (1 + (excess > WIDE * count).int() + (excess > WIDER * count))).short()


def _coded_channels(mean: Tensor, variance: Tensor, codes_left: int) -> Tensor:
    """Flags for one block."""
    better = highest(variance * (variance + mean.square()), min(codes_left, CODED_BLOCK))
    excess = (variance.double() * torch.where(better, 1, -FLAT_RATIO)).sum(-1, keepdim=True)
    return better | (excess < 0) & (mean.shape[-1] == PLAN_BLOCK)


def _gains(plan: Tensor) -> Tensor:
    return 1 << GAIN_OCTAVES * (plan - 1).clamp(min=0)


def _halves(layout: Layout, x: Tensor, plan: Tensor) -> Tensor:
    """[2, ..., coded]: x in each block's first 32 coded channels, and in its others or else 0."""
    coded = plan != 0
    rank = torch.cat([block.cumsum(-1) - 1 for block in coded.split(PLAN_BLOCK, -1)], -1)
    block = torch.arange(layout.width, device=x.device) // PLAN_BLOCK
    places = rank // CODED_BLOCK * layout.coded + block * CODED_BLOCK + rank % CODED_BLOCK
    places = places.where(coded, 2 * layout.coded).expand_as(x)  # a spare place, which is dropped
    halves = x.new_zeros(*x.shape[:-1], 2 * layout.coded + 1).scatter(-1, places, x)
    return halves[..., :-1].unflatten(-1, (2, -1)).movedim(-2, 0)


def _encode(layout: Layout, gaps: Tensor, plan: Tensor) -> tuple[Tensor, Tensor]:
    """The scales [H, GROUP, 1] and the codes [H, GROUP, coded] of gaps [H, GROUP, width].

    The gaps are first rounded to whole steps, which makes every later sum exact in any order.
    """
    gaps, coded = gaps / _gains(plan), plan != 0
    kept, flat = gaps.where(coded, 0), _halves(layout, plan, plan)[1] != 0
    energy, whole_energy = (x.double().square().sum(-1, keepdim=True) for x in (kept, gaps))
    step = (energy / coded.sum(-1, keepdim=True)).sqrt().float().clamp(min=1e-30) * (1 / STEPS)
    first, second = _halves(layout, (kept / step).round(), plan) @ _rotation(layout, gaps.device)
    # A step of one deviation is within 1% of the best 2-bit quantiser of a Gaussian.
    far = first * first >= STEPS**2 * layout.rotation
    codes = 2 * (first >= 0) + torch.where(flat, second >= 0, far == (first >= 0))
    overlap = (first.abs() + second.abs()) * torch.where(flat, SIGN_WEIGHT, far + 0.5)
    overlap, stood_for = overlap.sum(-1, keepdim=True).clamp(min=1), (energy * whole_energy).sqrt()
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
    plan = mean.view(torch.int16) & PLAN_BITS
    first, second = _halves(layout, q[:, None] * _gains(plan), plan) @ _rotation(layout, q.device)
    flat = _halves(layout, plan, plan)[1] != 0
    slopes = torch.cat([first, (2 * second - first) * flat], -1)  # [H, groups, n, 2 * coded]
    if rounded:
        unit = slopes.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        slopes = (slopes / unit).round() * unit
    planes = torch.cat([codes - 1.5, (codes & 1) - 0.5], -2)
    gaps = slopes @ planes * (scales << SCALE_SHIFT).view(torch.float32)
    logits = gaps + q[:, None] @ mean.float().mT
    return logits.transpose(1, 2).reshape(*q.shape[:2], -1, layout.page)

import triton
import triton.language as tl

from .. import layout
from ..buffers import StoreBuffers
from .codec import decode, moments
from .common import GROUP, digest_address, header_address, page_address, pointer, rounded, tuning
from .launch import entry
from .plan import CONSTANT, PLAN_BITS, coded_logs, gains, is_flat, make_plan, split_mean, unrotation

NO_SKETCH, RUN, STEPS = map(tl.constexpr, (layout.NO_SKETCH, layout.RUN, layout.STEPS))
SCALE_SHIFT, LOWEST_SCALE = tl.constexpr(layout.SCALE_SHIFT), tl.constexpr(layout.LOWEST_SCALE)
SIGN_WEIGHT = tl.constexpr(layout.SIGN_WEIGHT)
HALF_STEP = tl.constexpr(1 << layout.SCALE_SHIFT - 1)  # between two scales


def sketch(store: StoreBuffers, row: int, first: int, count: int) -> None:
    if store.layout.sketch != layout.NO_SKETCH:
        _sketch[(count, store.window.shape[1])](
            store.table[row], first, store.layout, **tuning(8, 255, exact=True)
        )


@entry()
def _sketch(table: tl.tensor, first: int, L: tl.constexpr) -> None:
    sketch_group(table, tl.program_id(1).to(tl.int64), first + tl.program_id(0), L)


@triton.jit
def sketch_group(table: tl.tensor, head: tl.tensor, group: tl.tensor, L: tl.constexpr) -> None:
    """Three passes, 64 channels at a time: for the plan, for the gaps' lengths, and for codes."""
    sketch = digest_address(table, head, group, True, L) + L.sketch_at
    means = pointer(sketch, tl.int16) + tl.arange(0, 64)[None, :]
    channels, varying, sums = 0, 0, 0
    for start in range(0, L.width, 64):
        logs = coded_logs(_keys(table, head, group - group % RUN, start, L), start, L)
        channels += tl.sum((logs != 0).to(tl.int32))
        varying += tl.sum((logs > CONSTANT).to(tl.int32))
        sums += tl.sum(tl.where(logs > CONSTANT, logs, 0))
        # They wait where the mean will be.
        tl.store(means + start, logs.to(tl.int16), start + tl.arange(0, 64)[None, :] < L.width)
    tl.debug_barrier()

    energy, whole_energy = tl.zeros((GROUP,), tl.float64), tl.zeros((GROUP,), tl.float64)
    for start in range(0, L.width, 64):
        keys, inside = _keys(table, head, group, start, L), start + tl.arange(0, 64) < L.width
        plan = make_plan(tl.load(means + start, inside[None, :], 0).to(tl.int32), varying, sums)
        bits = moments(keys)[0].to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        bits = (bits - (bits & PLAN_BITS) + plan).to(tl.int16)
        tl.debug_barrier()
        tl.store(means + start, bits, inside[None, :])
        gaps = _gaps(keys, bits).to(tl.float64)
        energy += tl.sum(tl.where(plan != 0, gaps * gaps, 0.0), 1)
        whole_energy += tl.sum(gaps * gaps, 1)
    tl.debug_barrier()

    step = tl.maximum(tl.sqrt(energy / channels).to(tl.float32), 1e-30) * (1 / STEPS)
    overlap = tl.zeros((GROUP,), tl.float32)
    for start in range(0, L.width, 64):
        bits = tl.load(means + start, start + tl.arange(0, 64)[None, :] < L.width, 0)
        plan, gaps = split_mean(bits)[1], _gaps(_keys(table, head, group, start, L), bits)
        whole = rounded(
            tl.div_rn(tl.where(plan != 0, gaps, 0.0), tl.broadcast_to(step[:, None], gaps.shape))
        )
        codes, own_overlap = _encode(whole.to(tl.float16), plan, L)
        overlap += own_overlap
        _store_codes(sketch, codes, start // 2, L)
    stood_for = tl.sqrt(energy * whole_energy)
    scales = stood_for / (tl.maximum(overlap, 1.0).to(tl.float64) * step.to(tl.float64))
    nearest = (scales.to(tl.float32).to(tl.int32, bitcast=True) + HALF_STEP) >> SCALE_SHIFT
    nearest = tl.minimum(tl.maximum(nearest - LOWEST_SCALE, 0), 255).to(tl.uint8)
    tl.store(pointer(sketch + L.sketch_scales_at, tl.uint8) + tl.arange(0, GROUP), nearest)


@triton.jit
def _keys(
    table: tl.tensor, head: tl.tensor, group: tl.tensor, start: int, L: tl.constexpr
) -> tl.tensor:
    cell = tl.arange(0, GROUP)
    pages = page_address(table, head, group * L.group_pages + cell // L.page, cell >= 0, L)
    headers = header_address(table, head, group, True, L) + tl.zeros((GROUP,), tl.int64)
    return decode(pages, cell % L.page, headers, cell >= 0, start, L, False, 64)


@triton.jit
def _gaps(keys: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """From the mean in those bits, divided by their gains."""
    mean, plan = split_mean(bits)
    return (keys - mean) * tl.div_rn(tl.full(plan.shape, 1.0, tl.float32), gains(plan))


@triton.jit
def _encode(whole: tl.tensor, plan: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """One block's codes, and their products with its gaps. Small whole numbers times 1 or -1 are
    exact on tensor cores."""
    rotation, flat = tl.trans(unrotation(plan, L)), is_flat(plan)
    twins = flat & (tl.arange(0, 64)[None, :] >= 32)
    first = tl.dot(tl.where(twins, 0.0, whole), rotation)
    second = tl.dot(tl.where(twins, whole, 0.0), rotation)
    high, far = first >= 0, first * first >= STEPS * STEPS * L.rotation
    codes = 2 * high.to(tl.int32) + tl.where(flat, second >= 0, far == high).to(tl.int32)
    weights = tl.where(flat, SIGN_WEIGHT, far.to(tl.float32) + 0.5)
    return codes, tl.sum((tl.abs(first) + tl.abs(second)) * weights, 1)


@triton.jit
def _store_codes(sketch: tl.tensor, codes: tl.tensor, first: int, L: tl.constexpr) -> None:
    """`codes` is [GROUP, 32], from that coded channel on."""
    packed = tl.sum(tl.reshape(codes, (4, 16, 32)) << 2 * tl.arange(0, 4)[:, None, None], 0)
    slot = first + tl.arange(0, 32)[None, :]
    byte = slot // 4 * GROUP + 4 * tl.arange(0, 16)[:, None] + slot % 4
    codes_at = pointer(sketch + L.sketch_codes_at, tl.uint8)
    tl.store(codes_at + byte, packed.to(tl.uint8), slot < L.coded)


@triton.jit
def load_scales(sketches: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """float32 [groups, GROUP], or [GROUP] for one sketch."""
    first = tl.expand_dims(pointer(sketches + L.sketch_scales_at, tl.uint8), -1)
    bits = tl.load(first + tl.arange(0, GROUP)).to(tl.int32)
    return ((bits + LOWEST_SCALE) << SCALE_SHIFT).to(tl.float32, bitcast=True)


@triton.jit
def decode_sketch(sketch: tl.tensor, start: int, L: tl.constexpr) -> tl.tensor:
    """float32 [GROUP, 64]: one block of the keys that a sketch stands for, padded with zeros."""
    channel, cell = start + tl.arange(0, 64)[None, :], tl.arange(0, GROUP)[:, None]
    mean, plan = split_mean(tl.load(pointer(sketch, tl.int16) + channel, channel < L.width, 0))
    quad = start // 8 + tl.arange(0, 8)[None, :]
    words = pointer(sketch + L.sketch_codes_at, tl.int32) + quad * 16 + cell % 16
    fours = tl.load(words, quad < L.coded // 4, 0) >> 2 * (cell // 16)
    codes = tl.reshape(fours[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :], (GROUP, 32))
    highs, lows = (codes & 2).to(tl.float16) - 1, (codes & 1).to(tl.float16) * 2 - 1
    back, flat = unrotation(plan, L), is_flat(plan)
    twins = flat & (tl.arange(0, 64)[None, :] >= 32)
    gaps = tl.dot(tl.where(flat, highs, highs + 0.5 * lows), tl.where(twins, 0.0, back))
    gaps = tl.dot(lows, tl.where(twins, back, 0.0), gaps)
    return mean + gaps * load_scales(sketch, L)[:, None] * gains(plan)

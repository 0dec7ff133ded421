import pytest
import torch
import triton
import triton.language as tl

from kvstream_torch import KVStream
from kvstream_torch.kernels.backend import Kernels
from tests.helpers import needs_interpreter, part, random_qkv
from tests.kernels.sanitizer import sanitized

pytestmark = needs_interpreter


@triton.jit
def _planted(data, FAULT: tl.constexpr):
    lane = tl.arange(0, 8)
    own = data + tl.program_id(0) * (0 if FAULT == "two programs" else 8)
    values = tl.load(own + lane + (1 if FAULT == "out of bounds" else 0))
    tl.debug_barrier()
    tl.store(own + (lane // 2 if FAULT == "two lanes" else lane), values)
    if FAULT != "no barrier":
        tl.debug_barrier()
    tl.load(own + 7 - lane)


@pytest.mark.parametrize("fault", ["out of bounds", "two programs", "two lanes", "no barrier"])
def test_planted_faults_are_found(fault):
    with sanitized():
        _planted[(2,)](torch.zeros(16), "none")
        with pytest.raises(Exception, match=fault):
            _planted[(2,)](torch.zeros(16), fault)


@pytest.mark.parametrize(
    ("options", "poison"),
    [
        ({"evict": "clock", "format": "int8"}, float("nan")),
        ({"evict": "lrfu", "format": "q4", "page": 8}, float("inf")),
        ({"evict": "forecast", "format": "fp8", "selector": None}, 0.0),
    ],
)
def test_no_kernel_races_or_leaves_its_buffers(options, poison):
    """Padding, a prefill, a seal within a draft, evictions, overflows and a poisoned row."""
    qkv = random_qkv(337, batch=2, heads=1, members=3, dim=48)
    qkv[1][1, :, 200:, 7] += 500  # the later groups are levelled
    for tensor in qkv:
        tensor[0, :, 100::117] = poison
    mask = torch.ones(2, 337, dtype=torch.bool)
    mask[1, :70] = mask[1, 335] = False
    with sanitized() as launches:
        stream = KVStream(1, 48, backend="triton", budget=256, resident=96, **options)
        stream.append(*part(qkv[1:], 0, 294), mask[:, :294])
        for start, end in ((294, 334), (334, 336), (336, 337)):
            indices = torch.randint(-1, end, (2, end - start, 12))
            own = {"indices": indices} if "selector" in options and not options["selector"] else {}
            out = stream(*part(qkv, start, end), mask=mask[:, start:end], **own)
            assert out[1].isfinite().all()
    skipped = {"scan", "sketch", "weigh_tiles", "choose_tiles"} if own else {"mark"}
    assert {launch.name[1:] for launch in launches} >= set(Kernels.__annotations__) - skipped
    assert stream.stats().overflows

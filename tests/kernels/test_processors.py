"""The parts of the CPU kernels that depend on the processor."""

import platform

import pytest

from tests.helpers import output_of

PRODUCTS = """
import sys
import numba
import numpy as np
from kvstream_torch.kernels.cpu.simd import add_pairs, load, multiply_pairs, store

@numba.njit("void(int32[::1], int32[::1], int32[::1])")
def dot(codes, levels, out):
    store(out, 0, add_pairs(multiply_pairs(load(codes, 0), load(levels, 0))))

print(dot.inspect_asm(dot.signatures[0]))
if sys.argv[1] == "run":
    rng = np.random.default_rng(0)
    codes, levels = rng.integers(0, 4, 64, np.int8), rng.integers(-127, 128, 64, np.int8)
    dot(codes.view(np.int32), levels.view(np.int32), out := np.zeros(16, np.int32))
    assert (out == (codes.astype(int) * levels).reshape(16, 4).sum(1)).all()
"""

HALVES = """
import numba
import numpy as np
from kvstream_torch.kernels.cpu.half import from_half, half_bits
from kvstream_torch.kernels.cpu.simd import load, store

def check(convert, given, expected, carrier):
    @numba.njit
    def both_ways(source, out):
        for at in range(len(source)):
            out[0, at] = convert(source[at])
        for at in range(0, len(source), 16):
            store(out, (1, at), convert(load(source, at)))

    both_ways(given, out := np.zeros((2, len(given)), carrier))
    for actual in out.view(expected.dtype):
        assert np.array_equal(actual, expected, equal_nan=True)
        assert (np.signbit(actual) == np.signbit(expected)).all()

every = np.arange(2**16, dtype=np.uint16)
exact = every.view(np.float16).astype(np.float32)
check(from_half, every, exact, np.float32)
ties = (exact + np.roll(exact, 1)) / 2
noise = np.random.default_rng(0).integers(0, 2**32, 2**20, np.uint32).view(np.float32)
floats = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), noise])
check(half_bits, floats, floats.astype(np.float16), np.uint16)
"""

TILES = """
import numba
import numpy as np
from kvstream_torch.kernels.cpu.dot import add_values, key_logits
from kvstream_torch.kernels.cpu.quads import pack_levels
from kvstream_torch.kernels.cpu.simd import load, store

@numba.njit
def products(q, codes, scales, logits, sums, levels):
    key_logits(q, 0, codes, scales, 13, 0, logits)
    add_values(logits, 0, codes, scales, 13, 0, scales[:4, 0].copy(), sums)
    a, b, c, d = load(q, (0, 0)), load(q, (1, 0)), load(q, (2, 0)), load(q, (3, 0))
    store(levels, 0, pack_levels(a * -127, b * -127, c * -127, d * -127))

rng = np.random.default_rng(0)
q, scales = rng.random((4, 80), np.float32), rng.random((16, 2), np.float32)
codes, levels = rng.integers(0, 128, (16, 80), np.int8), np.zeros(16, np.int32)
products(q, codes, scales, logits := np.ones(128, np.float32), sums := q.copy(), levels)
rows = codes * scales.repeat(64, 1)[:, :80] * (np.arange(16) < 13)[:, None]
assert np.allclose(logits[:64].reshape(16, 4), rows @ q.T)
assert np.allclose(sums, q * scales[:4, :1] + q @ rows.T @ rows)
quads = np.rint(q[:, :16] * -127).reshape(4, 4, 4).swapaxes(0, 1)
assert (levels.view(np.int8) == quads.ravel()).all()
"""

PANELS = """
import sys
import numba
import numpy as np
from kvstream_torch.kernels.cpu.panels import multiply, multiply_codes, multiply_int16

@numba.njit("void(float32[:, :, ::1], int32[:, :, ::1], int32[:, :, ::1], boolean)")
def products(out, a, b, paired):
    multiply_codes(out[0], a[0], (8, 1), b[0], 8, True, 64)
    multiply_int16(out[1], a[1], (8, 1), b[1], 8, True, 64)
    multiply(out[2], a[2], (8, 1), b[2], 8, paired, True)

print(products.inspect_asm(products.signatures[0]))
if sys.argv[1] == "run":
    rng, kinds = np.random.default_rng(0), ((np.int8, 4), (np.int16, 2), (np.float32, 1))
    a = [rng.integers(0, 4, (4, 8, n)).astype(kind) for kind, n in kinds]
    b = [rng.integers(-127, 128, (8, 64, n)).astype(kind) for kind, n in kinds]
    words = (np.stack([x.view(np.int32)[..., 0] for x in side]) for side in (a, b))
    products(out := np.ones((3, 4, 64), np.float32), *words, False)
    for got, left, right in zip(out, a, b):
        assert (got == np.einsum("rdn,dln->rl", left.astype(int), right.astype(int))).all()
"""

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


def run_as(processor, features, *program):
    env = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    return output_of("-c", *program, env=env).splitlines()


@pytest.mark.parametrize(
    ("processor", "features", "register"),
    [("haswell", "+avx2", "ymm"), ("skylake-avx512", "+avx2,+avx512f,+avx512bw", "zmm")],
)
def test_the_widest_integer_products_are_used(processor, features, register):
    lines = run_as(processor, features, PRODUCTS, "compile")
    assert any("vpmaddubsw" in line and register in line for line in lines)


def test_the_portable_products_are_right():
    assert not any("vpmaddubsw" in line for line in run_as("x86-64", "+sse2", PRODUCTS, "run"))


def test_a_tiles_products_on_narrow_vectors():
    run_as("x86-64", "+sse2", TILES)


def test_a_panels_products_on_narrow_vectors():
    run_as("x86-64", "+sse2", PANELS, "run")


def test_a_panels_products_use_vnni_and_bfloat16_where_they_exist():
    features = "+avx2,+avx512f,+avx512bw,+avx512vl,+avx512vnni,+avx512bf16"
    code = " ".join(run_as("cooperlake", features, PANELS, "compile"))
    assert all(name in code for name in ("vpdpbusd", "vpdpwssd", "vdpbf16ps"))


def test_fp16_converts_exactly_without_f16c():
    run_as("x86-64", "+sse2", HALVES)

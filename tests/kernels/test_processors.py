"""The one part of the CPU kernels that depends on the processor."""

import platform

import pytest

from tests.helpers import output_of

PROGRAM = """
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

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


def assembly(processor, features, action):
    env = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    return output_of("-c", PROGRAM, action, env=env).splitlines()


@pytest.mark.parametrize(
    ("processor", "features", "register"),
    [("haswell", "+avx2", "ymm"), ("skylake-avx512", "+avx2,+avx512f,+avx512bw", "zmm")],
)
def test_the_widest_integer_products_are_used(processor, features, register):
    lines = assembly(processor, features, "compile")
    assert any("vpmaddubsw" in line and register in line for line in lines)


def test_the_portable_products_are_right():
    assert not any("vpmaddubsw" in line for line in assembly("x86-64", "+sse2", "run"))

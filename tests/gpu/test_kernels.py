"""The compiled kernels, beside the reference."""

import pkgutil
from importlib import import_module

import pytest
import torch

from kvstream_torch._base.options import PAGES
from kvstream_torch.kernels import triton as package
from kvstream_torch.kernels.layout import FORMATS
from kvstream_torch.kernels.triton.launch import Entry
from tests.gpu.histories import Case, play
from tests.gpu.models import SPARSE
from tests.helpers import python, relative_error
from tests.simulated_gpu import card


def check(case, past=596, **options):
    """Through a chunk of a prompt, a draft that seals a group, and steps that evict."""
    if card.target == "sm_90":  # the emulator lacks wgmma
        options["prefill"] = "stepwise"
    life = [past], [55, 1, 5, 1]
    outputs, stream = play(case, "cuda", *life, **SPARSE | options)
    expected, _ = play(case, "cpu", *life, backend="reference", **SPARSE | options)
    stream._check()
    limit = 2e-3 if case.dtype == torch.float32 else 1e-2
    assert max(map(relative_error, outputs, expected)) < limit, case


def test_every_kernel_runs_compiled():
    with card.counting() as counts:
        check(Case(), past=8404)  # these two are what tests/kernels/test_compile.py compiles
        check(Case(options={"selector": None}))
        check(Case(head_dim=80, latent=64))
    names = (each.name for each in pkgutil.iter_modules(package.__path__))
    members = (vars(import_module(f"{package.__name__}.{name}")).values() for name in names)
    entries = {each.name for values in members for each in values if isinstance(each, Entry)}
    assert entries <= counts.kernels.keys()


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_format(format):
    """`test_another_target` runs this on the other targets."""
    turn = [*FORMATS].index(format)
    dtype = (torch.bfloat16, torch.float16, torch.float32)[turn % 3]
    if card.target == "sm_61" and dtype == torch.bfloat16:
        dtype = torch.float16
    evict = ("clock", "lrfu", "forecast")[turn // 2 % 3]
    check(Case(dtype, 64, 2, extras=turn % 2), format=format, evict=evict, page=PAGES[turn % 5])


def passes_on(target, *arguments):
    simulated = "-m", "tests.simulated_gpu", "--target", target
    result = python(*simulated, "-m", "pytest", "-p", "no:cacheprovider", *arguments, timeout=None)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_61", "sm_80", "sm_90", "sm_120"])
def test_another_target(target):
    passes_on(target, f"{__file__}::test_a_format")


@pytest.mark.slow
def test_all_that_awaits_a_real_gpu():
    """`make test` runs these in Triton's interpreter, or skips them."""
    passes_on(card.target, "-m", "gpu and not slow and not simulated", "--ignore", "tests/vllm")

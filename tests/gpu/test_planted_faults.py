"""Faults planted in the product. The simulated GPU, or a journey on it, must catch each."""

import gc
from contextlib import nullcontext

import pytest
import torch

from kvstream_torch.kernels.triton import attend, resolve
from kvstream_torch.kernels.triton.launch import Entry
from tests.gpu.histories import Case, play
from tests.gpu.models import SPARSE
from tests.gpu.test_kernels import check
from tests.helpers import filled, part, random_qkv
from tests.simulated_gpu import BreachError, card

SMALL = Case(torch.float32, 32, 2)  # the journeys' shape


@pytest.fixture(autouse=True)
def tidy():
    yield
    gc.collect()
    card.breaches.clear()


def test_a_missing_wait_for_a_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda self, other: None)
    with pytest.raises(BreachError, match="races with"):
        check(SMALL)


def test_pages_that_are_not_pinned(monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **how: empty(*size, **how))
    with pytest.raises(BreachError, match="pageable"):
        check(SMALL)


def test_pinned_ram_that_is_freed_without_a_wait(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    stream = filled(random_qkv(300, backend="triton"), 300, **SPARSE)
    stream.reset()
    assert any("freed while a kernel" in text for text in card.breaches)


def test_launches_on_the_wrong_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    with pytest.raises(BreachError, match="uses the memory of cuda:1"):
        play(SMALL, "cuda:1", [300], [1], **SPARSE)


def test_a_wait_within_a_capture(monkeypatch):
    qkv = random_qkv(302, backend="triton")
    stream = filled(qkv, 300, **SPARSE)
    stream.reserve(302)
    stream(*part(qkv, 300, 301))
    launch = Entry._launch

    def launch_and_look(*args, **options):
        launch(*args, **options)
        qkv[0].sum().item()

    monkeypatch.setattr(Entry, "_launch", launch_and_look)
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        stream(*part(qkv, 301))
    assert "waits for the device during a capture" in card.breaches[0]


PLANTS = {  # the verdict: a function, its text, and what that becomes
    "between warps": (attend._attend.jit, "MEMBERS + member) *", "MEMBERS + 0 * member) *"),
    "between blocks": (attend._attend.jit, "out = partials + (", "out = partials + 0 * ("),
    "misaligned": (
        attend._attend.jit,
        "slot.to(tl.int64) * L.page_bytes",
        "slot * L.page_bytes + 2",
    ),
    "out of bounds": (resolve._resolve.jit, "slot_of + pool * pages,", "slot_of - 4,"),
}


@pytest.mark.parametrize("verdict", PLANTS)
def test_a_fault_in_a_kernel(verdict):
    def rewrite(text):
        function._unsafe_update_src(text)
        for entry in (attend._attend, resolve._resolve):
            entry.jit.hash = None
            entry.jit.device_caches.clear()
            entry._binaries.clear()

    function, old, new = PLANTS[verdict]
    source = function.src
    assert old in source
    rewrite(source.replace(old, new))
    try:
        with pytest.raises(BreachError, match=verdict):
            play(SMALL, "cuda", [500], [1], **SPARSE)
    finally:
        rewrite(source)

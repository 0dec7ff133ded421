"""Bad input is named, and a call that fails leaves the stream as it was."""

import errno
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch._base import ram as _ram
from kvstream_torch._stream.backends import choose_backend
from tests.helpers import (
    FAST_BACKENDS,
    SPARSE,
    decode,
    filled,
    needs_gpu,
    part,
    random_qkv,
    same_bits,
)

QKV = random_qkv(670)


def drop_last_group(store):
    store.groups[0] = store.groups[0][:-1]


@pytest.fixture
def stream():
    """One token short of a seal. After the test, it must go on as an untouched one does."""
    ours, untouched = (filled(QKV, 650, **SPARSE) for _ in range(2))
    for each in (ours, untouched):
        each(*part(QKV, 650, 655))
    yield ours
    assert ours.length == 655
    assert ours.stats().coverage is not None
    assert same_bits(decode(ours, QKV), decode(untouched, QKV))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("format", "int4"),
        ("resident", 0),
        ("resident", "lots"),
        ("resident", True),
        ("evict", "lru"),
        ("half_life", float("nan")),
        ("budget", 255),
        ("selector", "best"),
        ("stickiness", 0.5),
        ("page", 24),
        ("backend", "cuda"),
        ("residents", 1),
    ],
)
def test_a_wrong_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        KVStream(2, 32, **{name: value})


def test_options_may_be_written_as_people_type_them():
    typed = KVStream(2, 32, format="Q4_0", resident="32K", evict="LRFU", budget="All", page="8")
    assert repr(typed) == repr(KVStream(2, 32, format="q4", evict="lrfu", budget=None, page=8))
    assert "resident=5008" in repr(KVStream(2, 32, resident=5000))


def test_a_pool_below_the_budget_warns():
    with pytest.warns(UserWarning, match="below the budget"):
        KVStream(2, 32, resident=16)


def test_backends_follow_the_device(monkeypatch):
    assert choose_backend("auto", torch.device("cpu")) == "cpu"
    assert choose_backend("auto", torch.device("cuda")) == "triton"
    with pytest.warns(UserWarning, match="reference"):
        assert choose_backend("auto", torch.device("mps")) == "reference"
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET"):
        choose_backend("triton", torch.device("cpu"))


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("q has shape", lambda q, k, v: {"q": q[..., :16]}),
        ("q has 3 heads", lambda q, k, v: {"q": q[:, :3]}),
        ("q has dtype", lambda q, k, v: {"q": q.half()}),
        ("q is on device", lambda q, k, v: {"q": q.to("meta")}),
        ("k has shape", lambda q, k, v: {"k": k[0]}),
        ("k must be a tensor", lambda q, k, v: {"k": k.numpy()}),
        ("v has shape", lambda q, k, v: {"v": v[:, :, :1]}),
        ("k has dtype", lambda q, k, v: {"q": q.half(), "k": k.half(), "v": v.half()}),
        ("k has batch", lambda q, k, v: {"k": k[[0, 0]], "v": v[[0, 0]]}),
        ("mask has shape", lambda q, k, v: {"mask": torch.ones(1, 657).bool()}),
        ("mask has dtype", lambda q, k, v: {"mask": torch.zeros(1, 2)}),
        ("scale", lambda q, k, v: {"scale": float("nan")}),
        ("sinks", lambda q, k, v: {"sinks": torch.zeros(3)}),
        ("selector=None", lambda q, k, v: {"indices": torch.zeros(1, 2, 1).int()}),
    ],
)
def test_a_wrong_input_is_named(stream, message, spoil):
    step = part(QKV, 655, 657)
    with pytest.raises(ValueError, match=message):
        stream(**dict(zip("qkv", step, strict=True)) | spoil(*step))


def test_wrong_lengths_and_rows_are_named(stream):
    for call, value in ((stream.truncate, 656), (stream.truncate, -1), (stream.reorder, [1])):
        with pytest.raises(ValueError, match=r"length|rows"):
            call(value)
    with pytest.raises(TypeError, match=r"cache\.save"):
        pickle.dumps(stream)


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_negated_view_is_read_with_its_sign(tokens):
    def negated(tensor):
        return torch.complex(tensor, -tensor).conj().imag

    def play(view):
        q, k, v, sinks = map(view, (*QKV, torch.arange(4.0)))
        stream = filled((q, k, v), 400, **SPARSE)
        return stream(*part((q, k, v), 400, 400 + tokens), sinks=sinks)

    assert negated(QKV[0]).is_neg()
    torch.testing.assert_close(play(negated), play(torch.clone))


@pytest.mark.parametrize("shape", [(1, 1), (1, 2, 1), (1, 4, 1, 1), (1, 2, 2, 1), (1, 2, 1, 1, 1)])
def test_indices_of_another_shape_are_refused(shape):
    with pytest.raises(ValueError, match=r"indices has shape.*kv_heads"):
        KVStream(2, 32, selector=None)(*part(QKV, 0, 1), indices=torch.zeros(shape).int())


@pytest.mark.parametrize(
    ("invariant", "spoil"),
    [
        ("one length", lambda stream: stream._positions.lengths.add_(1)),
        ("table names", lambda stream: stream._layer.store.table[0, 1].add_(16)),
        ("holds one group", lambda stream: stream._layer.store.groups[0][0].chunk.places.reverse()),
        ("whole capacity", lambda stream: drop_last_group(stream._layer.store)),
        ("inverse", lambda stream: stream._layer.pool.slot_of.fill_(0)),
        ("page's bytes", lambda stream: stream._layer.pool.data.add_(1)),
        ("only sealed pages", lambda stream: stream._layer.selector.histories[0].fill_(1)),
    ],
)
def test_the_check_finds_a_broken_invariant(invariant, spoil):
    stream = filled(QKV, 650, **SPARSE)
    stream(*part(QKV, 650, 651))
    with torch.inference_mode():
        spoil(stream)
    with pytest.raises(AssertionError, match=invariant):
        stream._check()


@pytest.mark.parametrize("index", [-2, 301, 2**40])
def test_an_index_out_of_range_is_refused(index):
    stream = filled(QKV, 300, selector=None)
    with pytest.raises(ValueError, match="out of range"):
        stream(*part(QKV, 300, 301), indices=torch.tensor([[[0, index]]]))
    assert stream.length == 300


@needs_gpu
@pytest.mark.gpu
def test_on_a_gpu_an_index_out_of_range_is_reported_later():
    qkv = random_qkv(301, backend="triton")
    stream = filled(qkv, 300, selector=None)
    out = stream(*part(qkv, 300), indices=torch.tensor([[[0, 2**40]]]).cuda())
    assert out.isfinite().all()
    with pytest.raises(ValueError, match="out of range"):
        stream.stats()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_hook_that_raises(stream, error):
    def fail(selected):
        raise error

    before = stream.stats()
    with stream.register_select_hook(fail), pytest.raises(error):
        stream(*random_qkv(3))
    assert replace(stream.stats(), coverage=None) == replace(before, coverage=None)


@pytest.mark.parametrize("kernel", ["scan", "select", "resolve", "fetch", "attend", "seal"])
def test_an_interruption_at_any_kernel(stream, kernel):
    def interrupt(*args):
        raise KeyboardInterrupt

    store = stream._layer.store
    kernels, store.kernels = store.kernels, replace(store.kernels, **{kernel: interrupt})
    with pytest.raises(KeyboardInterrupt):
        stream(*random_qkv(300 if kernel == "seal" else 3))
    store.kernels = kernels


def test_ram_that_cannot_be_allocated(stream, monkeypatch):
    huge = torch.zeros(1, 2, 1, 32).expand(-1, -1, 300_000, -1)

    def refuse(*size, **options):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    for owner, name, value in (
        (_ram, "available_ram", lambda: 2**20),
        (_ram.mmap, "mmap", refuse),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            with pytest.raises(MemoryError, match="shorter context"):
                stream.append(huge, huge)


@pytest.mark.parametrize("backend", [*FAST_BACKENDS, "reference"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("options", [{"evict": "forecast"}, {"format": "q4"}])
def test_nan_and_infinity_stay_in_their_own_sequence(backend, poison, options):
    qkv = random_qkv(604, batch=2, backend=backend)
    options = SPARSE | options | {"backend": backend}
    expected = decode(KVStream(2, 32, **options), qkv, [600, 1, 3])
    for spoiled in range(3):
        inputs = [tensor.clone() for tensor in qkv]
        inputs[spoiled][0, :, 1::50, ::3] = poison
        stream = KVStream(2, 32, **options)
        assert same_bits(decode(stream, inputs, [600, 1, 3])[1], expected[1])
        stream._check()


def test_a_dropped_stream_frees_its_memory_without_the_collector():
    stream = filled(QKV, 650)
    decode(stream, QKV)
    held = [weakref.ref(x) for x in (stream._layer.pool.data, *stream._layer.store.groups[0])]
    gc.disable()
    try:
        del stream
        assert not any(reference() is not None for reference in held)
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_streams_in_two_threads(backend):
    inputs = [random_qkv(900, backend=backend) for _ in range(2)]

    def play(qkv):
        return decode(filled(qkv, 600, **SPARSE), qkv)

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(play, inputs))
    assert all(map(same_bits, together, map(play, inputs)))


def test_backward_is_refused():
    with torch.enable_grad():
        out = KVStream(2, 32)(*(tensor.requires_grad_() for tensor in random_qkv(3)))
        with pytest.raises(RuntimeError, match="inference"):
            out.sum().backward()

"""torch.compile, and what CUDA graphs ask of a stream."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from kvstream_torch import KVStream
from tests.helpers import SPARSE, decode, filled, part, random_qkv, same_bits


class Decoder(torch.nn.Module):
    """Two layers. Positions come from the first stream, before and after its step."""

    def __init__(self):
        super().__init__()
        self.streams = torch.nn.ModuleList(
            KVStream(2, 32, **SPARSE, stickiness=1) for _ in range(2)
        )

    def forward(self, q, k, v):
        start = self.streams[0].length
        for stream in self.streams:
            q = q + stream(q, k, v, scale=0.2)
        return q, start, self.streams[0].length


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def test_a_decoder_compiles_once_across_seals_evictions_growth_and_streams(compiler):
    qkv, eager = random_qkv(800), Decoder()
    eager(*part(qkv, 0, 600))
    for stream in eager.streams:
        stream.reserve(700)
    step = torch.compile(Decoder.forward, backend=compiler, fullgraph=True)
    for first in (600, 700):
        compiled = copy.deepcopy(eager)
        for position in range(first, first + 100):
            inputs = [tensor.clone() for tensor in part(qkv, position, position + 1)]
            out, before, after = step(compiled, *inputs)
            assert same_bits(out, eager(*inputs)[0])
            assert (before, after) == (position, position + 1)
    assert compiler.frame_count == 1
    assert compiled.streams[1]._evicted
    assert compiled.streams[1].stats().misses == eager.streams[1].stats().misses


def test_prefill_masks_and_unused_results_go_through_the_graph(compiler):
    qkv, real = random_qkv(403, batch=2), torch.rand(2, 400) > 0.1
    sinks = torch.randn(4)

    def play(stream):
        stream(*part(qkv, 0, 400), mask=real)
        return stream(*part(qkv, 400), softcap=5.0, sinks=sinks)

    compiled = torch.compile(play, backend=compiler, fullgraph=True)
    assert same_bits(compiled(KVStream(2, 32, **SPARSE)), play(KVStream(2, 32, **SPARSE)))
    with pytest.raises(ValueError, match="k has shape"):
        compiled(KVStream(1, 32))


def test_the_length_still_serves_as_an_int_where_a_graph_may_break(compiler):
    def positions(stream, qkv):
        start = stream.length
        stream(*qkv)
        return torch.arange(start, stream.length), qkv[0][0, 0, : stream.length - start - 1, 0]

    stream, qkv = KVStream(2, 32), random_qkv(3)
    for start in (0, 3):
        numbers, sliced = torch.compile(positions, backend=compiler)(stream, qkv)
        assert numbers.tolist() == [start, start + 1, start + 2] and len(sliced) == 2


def test_a_compiled_backward_is_refused_too(compiler):
    with torch.enable_grad():
        stream = torch.compile(KVStream(2, 32), backend=compiler)
        out = stream(*(tensor.requires_grad_() for tensor in random_qkv(3)))
        with pytest.raises(RuntimeError, match="inference"):
            out.sum().backward()


def test_an_unpickled_stream_is_not_taken_for_its_original(compiler):
    original = KVStream(2, 32)
    twin = pickle.loads(pickle.dumps(original))
    torch.compile(twin, backend=compiler, fullgraph=True)(*random_qkv(3))
    assert (original.length, twin.length) == (0, 3)


@pytest.mark.parametrize("prompt", [5, 400])
@pytest.mark.parametrize("reserve_first", [True, False])
def test_after_a_reserve_and_a_prompt_a_step_keeps_nothing_new(prompt, reserve_first):
    qkv, stream = random_qkv(500), KVStream(2, 32, **SPARSE)
    stream.reserve(500 * reserve_first)
    stream(*part(qkv, 0, prompt))
    stream.reserve(500 * (not reserve_first))
    before = addresses(stream), stream.stats().device_bytes
    decode(stream, qkv)
    assert (addresses(stream), stream.stats().device_bytes) == before


def addresses(stream):
    layer = stream._layer
    owners = layer.store, layer.pool, stream._positions
    held = [
        *(value for owner in owners for value in vars(owner).values()),
        *layer.selector.histories,
    ]
    return [value.data_ptr() for value in held if torch.is_tensor(value)]


def test_no_buffer_moves_once_a_graph_is_captured():
    qkv = random_qkv(800, batch=2)
    stream = filled(qkv, 600, **SPARSE)
    with pytest.raises(ValueError, match="first call reserve"):
        stream._rows.begin_capture(601)
    stream.reserve(768)
    stream._rows.begin_capture(601)  # what a step does under capture
    before = addresses(stream)
    for grow in (
        lambda: stream.reserve(769),
        lambda: stream.append(*part(qkv, 600)[1:]),
        lambda: stream(*part(qkv, 600)),
        lambda: stream.reorder([0]),
    ):
        with pytest.raises(ValueError, match="recapture=True"):
            grow()
    stream.truncate(100)
    stream.reorder([1, 0])
    assert stream._positions.capacity == 768  # the graph counts on that many
    stream.append(*part(qkv, 100, 768)[1:])
    with pytest.raises(ValueError, match="recapture=True"):
        decode(stream, qkv)
    assert (addresses(stream), stream.length) == (before, 768)
    stream._check()
    stream.reserve(800, recapture=True)
    assert decode(stream, qkv).shape[2] == 32

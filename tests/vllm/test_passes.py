"""Blocks and planned passes, without an engine."""

from types import SimpleNamespace

import pytest
import torch

from kvstream_torch._base.options import Options
from kvstream_torch._stream.packed import LayerShape, PackedCache
from kvstream_torch._vllm.backend import WorkerPasses
from kvstream_torch._vllm.sequences import Sequences

KV = torch.randn(1200, 2, 32, generator=torch.Generator().manual_seed(0))


def make(block_size=128, **options):
    shape = LayerShape(Options.parse(**options), 2, 32, torch.float32, torch.device("cpu"))
    return Sequences(PackedCache({0: shape}, 3, 2048), block_size, keeps_prefixes=True)


def feed(sequences, name, start, end):
    with sequences.cache.passing([(sequences.row_at(name, start), end - start)]) as plan:
        return sequences.cache.attend(plan, 0, *[KV[start:end]] * 3)


@pytest.mark.parametrize("size", [64, 144, 528])
@pytest.mark.parametrize(("format", "error"), [("fp16", 2e-3), ("int8", 0.04), ("q4", 0.6)])
def test_a_hit_may_join_blocks_of_an_ended_and_a_running_request(size, format, error):
    sequences = make(size, format=format)
    sequences.start("ended", [1], 0, size)
    feed(sequences, "ended", 0, size)
    sequences.end("ended")
    sequences.start("running", [2, 3, 4], 0, 2 * size + 1)
    feed(sequences, "running", 0, 2 * size + 1)
    sequences.start("hit", [1, 3, 5], 2 * size, 2 * size + 9)
    sequences.check()
    cells = torch.empty(2, 2, 2 * size, 32)
    sequences.cache.layers[0].store.read(sequences.row_at("hit", 2 * size), 2 * size, 0, cells)
    assert (cells - KV[: 2 * size].transpose(0, 1)[:, None]).abs().max() < error


def test_a_block_that_vllm_hands_on_frees_its_groups():
    sequences = make()
    sequences.start("a", [1, 2, 3], 0, 384)
    feed(sequences, "a", 0, 384)
    sequences.end("a")
    assert sequences.held_groups() == 6
    sequences.start("b", [3, 2], 0, 200)
    assert sequences.held_groups() == 2
    with pytest.raises(RuntimeError, match="never saw them"):
        sequences.start("c", [7, 8], 128, 200)


def test_a_decoding_pass_reads_nothing_of_the_device_and_runs_where_it_was_captured():
    def batch(ends, padded):  # only what vLLM has on the host
        starts = torch.arange(padded + 1).clamp(max=len(ends))
        return SimpleNamespace(
            query_start_loc_cpu=starts,
            seq_lens_cpu_upper_bound=torch.tensor(ends + [0] * (padded - len(ends))),
            num_actual_tokens=padded,
        )

    eager, graphed = make(budget=256), make(budget=256)
    passes = WorkerPasses(graphed, lengths_lag=False)
    passes.prepare_capture(batch([], 8))  # wider than the three rows
    captured = passes.plan.steps
    passes.prepare(batch([], 8))
    for sequences in (eager, graphed):
        for name, first, length in (("a", 1, 700), ("b", 11, 300)):
            sequences.start(name, range(first, first + 8), 0, length)
            feed(sequences, name, 0, length)
    tokens = KV[[300, 700, 0, 0, 0, 0, 0, 0]]
    with passes.serving({"b": 1, "a": 1}):
        passes.prepare(batch([301, 701], 8))
        passes.plan.steps = captured  # all that a graph knows
        out = graphed.cache.attend(passes.plan, 0, *[tokens] * 3)
    assert out[:2].equal(torch.cat([feed(eager, "b", 300, 301), feed(eager, "a", 700, 701)]))
    assert not out[3:].any()
    graphed.check()

"""The simulated GPU accepts what CUDA does, and catches what it does not."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import triton
import triton.language as tl

from tests.simulated_gpu import BreachError, card

MIB = 2**20


@contextmanager
def breaching(text):
    with pytest.raises(BreachError, match=text):
        yield
    card.breaches.clear()


def ones(size=256):
    return torch.ones(size, device="cuda")


def captured(step, pool=None, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream):
        return graph, step()


@triton.jit
def doubled(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, 2 * tl.load(source + at))


@triton.jit
def shifted_in_place(data, BARRIER: tl.constexpr):
    at = tl.arange(0, 256)
    values = tl.load(data + at)
    if BARRIER:
        tl.debug_barrier()
    tl.store(data + 64 + at, values)


def test_devices_do_not_mix():
    assert (ones() + torch.tensor(2.0)).sum().item() == 768
    with breaching("one device"):
        ones() + torch.ones(256)
    with breaching("one device"):
        ones() + ones().to("cuda:1")
    with breaching("uses the memory of cuda:1"):
        doubled[(1,)](ones().to("cuda:1"), ones(), 256)


def test_waits_and_launches_are_counted():
    x = ones()
    with card.counting() as counts:
        doubled[(1,)](x + 1, x, 256)
        later = x.to("cpu", non_blocking=True)
        assert not counts.waits and later.isnan().all()  # it has yet to arrive
        assert x[0].item() == 4 and (later == 4).all()
    assert (counts.waits, counts.launches, counts.pins) == (1, 1, 1)
    assert counts.kernels == {"doubled": 1}
    assert [place.split(":")[0] for place in counts.waited_at] == ["gpu/test_simulator.py"]


def test_an_event_delivers_only_what_came_before_it():
    first, event = ones().to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()
    second = ones().to("cpu", non_blocking=True)
    event.synchronize()
    assert (first == 1).all() and second.isnan().all()


def test_kernels_reach_pinned_ram_and_no_other():
    source, target = torch.ones(256).pin_memory(), torch.zeros(512).pin_memory()
    doubled[(1,)](source, target, 256)
    target[256:] = 7  # which the kernel leaves alone
    assert target[0] == 0
    torch.cuda.synchronize()
    assert target.tolist() == [2] * 256 + [7] * 256
    doubled[(1,)](source, target, 256)
    source[3] = 5
    with breaching("the host wrote pinned RAM"):
        torch.cuda.synchronize()
    with breaching("pageable"):
        doubled[(1,)](torch.ones(256), ones(), 256)
    with breaching("out of bounds"):
        doubled[(1,)](ones(252), ones(), 256)
    doubled[(1,)](torch.ones(256).pin_memory(), ones(), 256)
    assert "freed while a kernel" in card.breaches.pop()


def test_a_race_between_warps_is_found():
    data = torch.arange(320.0, device="cuda")
    shifted_in_place[(1,)](data, True)
    assert data[64:].tolist() == [*range(256)]
    with breaching("a race between warps"):
        shifted_in_place[(1,)](data, False)


@pytest.mark.parametrize("missing", [None, "before", "after"])
def test_streams_must_wait_for_each_other(missing):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    x, halves = ones(), ones(512)
    with breaching("races with") if missing else nullcontext():
        if missing != "before":
            side.wait_stream(main)
        with torch.cuda.stream(side):
            doubled[(1,)](x, halves, 256)
        halves[256:] += x  # the other half, and a second reader
        if missing != "after":
            main.wait_stream(side)
        assert halves.sum() == 1024
    torch.cuda.synchronize()


@pytest.mark.parametrize("recorded", [True, False])
def test_freed_memory_is_lent_again_while_another_stream_reads_it(recorded):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if recorded:
        x.record_stream(side)
    del x
    with nullcontext() if recorded else breaching("then freed"):
        assert ones().sum() == 256
    torch.cuda.synchronize()


def test_the_card_has_a_size():
    before = torch.cuda.memory_allocated()
    card.size = torch.cuda.memory_reserved() + 3 * MIB
    torch.cuda.reset_peak_memory_stats()
    x = ones(MIB // 4)
    assert torch.cuda.mem_get_info() == (2 * MIB, card.size)
    assert (x + x).shape and torch.cuda.max_memory_allocated() == before + 2 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        x.repeat(3)
    del x
    assert torch.cuda.memory_allocated() == before


def test_fused_attention_holds_no_scores():
    q = torch.randn(1, 2, 1024, 32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    out = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.allclose(out[:, :, 0], q[:, :, 0])


def test_pinning_fails_on_request():
    card.pinning_limit = card.pinned_bytes + 4096
    kept = torch.empty(2049, dtype=torch.uint8, pin_memory=True)  # takes 4096
    with pytest.raises(RuntimeError, match="out of memory") as caught:
        ones().to("cpu", non_blocking=True)
    assert not isinstance(caught.value, torch.OutOfMemoryError)
    del kept
    card.pins_left = 1
    assert torch.ones(1).pin_memory().is_pinned()
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.ones(1).pin_memory()


def test_a_graph_replays_at_the_same_addresses():
    inputs, side = [ones()], torch.cuda.Stream()

    def step():
        out, main = inputs[0] + 1, torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            doubled[(1,)](out, out, 256)
        main.wait_stream(side)
        return out + 1

    graph, out = captured(step)
    assert out.isnan().all()  # a capture runs nothing
    for value in (1, 5):
        inputs[0].fill_(value)
        graph.replay()
        assert (out == 2 * value + 3).all()
    inputs[0] = ones()
    with breaching("has been freed"):
        graph.replay()


def test_graphs_that_share_a_pool_share_memory():
    x, reserved = ones(MIB // 4), {}
    for shared in (False, True):
        pool, before = torch.cuda.graph_pool_handle(), torch.cuda.memory_reserved()
        stream = torch.cuda.Stream
        (first, _), (second, out) = (
            captured(lambda: (x + 1).sum(), pool, None if shared else stream()) for _ in range(2)
        )
        reserved[shared] = (torch.cuda.memory_reserved() - before) // MIB
        second.replay()
        first.replay()
        assert out.isnan() if shared else out == MIB // 2  # it lies in the first's activations
        del first, second, out, _
    assert reserved == {False: 2, True: 1}


@pytest.mark.parametrize("cause", ["a wait", "a request"])
def test_a_failed_capture_leaves_its_stream_selected(cause):
    x, main = ones(), torch.cuda.current_stream()
    card.failing_captures = int(cause == "a request")
    with pytest.raises(RuntimeError, match="previous error during capture"):
        captured(lambda: x.sum().item())
    assert len(card.breaches) == (cause == "a wait")
    card.breaches.clear()
    assert torch.cuda.current_stream() != main and not torch.cuda.is_current_stream_capturing()
    torch.cuda.set_stream(main)

"""CUDA graphs that a caller captures, of a stream, a model's cache and a pass of drafts."""

import copy

import pytest
import torch

from kvstream_torch import KVStream, StreamingCache
from tests.gpu.models import HYBRID, PLAIN, SPARSE, model_of
from tests.helpers import filled, part, random_qkv, same_bits
from tests.hf.models import prompt
from tests.simulated_gpu import card
from tests.stream.packing import next_tokens, pack, packed_cache, run_pass


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step()


def test_a_streams_graph_follows_masks_seals_and_changes_between_replays():
    qkv = random_qkv(410, batch=2, backend="triton")
    stream = filled(qkv, 396, **SPARSE)
    stream.reserve(410)
    inputs, mask = [x.clone() for x in part(qkv, 396, 397)], torch.ones(2, 1).bool().cuda()
    stream(*inputs, mask=mask)
    eager = copy.deepcopy(stream)
    graph, out = captured(lambda: stream(*inputs, mask=mask))
    for at in range(397, 403):
        for target, new in zip(inputs, part(qkv, at, at + 1), strict=True):
            target.copy_(new)
        mask[0].fill_(at != 399)
        graph.replay()
        assert same_bits(out.cpu(), eager(*inputs, mask=mask).cpu())
        if at in (398, 400):
            for each in (stream, eager):
                each.truncate(each.length - 1)
                each.reorder([1, 0])
    assert stream.length == eager.length == 401
    stream._check()


def test_a_graph_that_outruns_its_room_is_reported():
    qkv, stream = random_qkv(256, backend="triton"), KVStream(2, 32, **SPARSE)
    stream.append(*part(qkv, 0, 254)[1:])
    stream(*part(qkv, 254, 255))
    graph, _ = captured(lambda: stream(*part(qkv, 255)))
    for _ in range(2):
        graph.replay()
    with pytest.raises(ValueError, match="ran out of reserved room at 256"):
        stream.stats()


@pytest.mark.parametrize("family", [PLAIN, HYBRID])
def test_a_models_graph_advances_all_layers_at_once(family):
    model, ids = model_of(family), prompt(45).cuda()
    cache = StreamingCache(model, **SPARSE)
    model(ids[:, :40], past_key_values=cache)
    cache.reserve(50)
    token, position = ids[:, 40:41].clone(), torch.tensor([[40]]).cuda()

    def step(cache):
        return model(token, position_ids=position, past_key_values=cache).logits

    step(cache)
    eager = copy.deepcopy(cache)
    graph, logits = captured(lambda: step(cache))
    for at in range(41, 45):
        token.copy_(ids[:, at : at + 1])
        position.fill_(at)
        with card.counting() as counts:
            result = step(cache) if at == 43 else graph.replay() or logits
        assert counts.kernels["_advance"] == 1
        assert same_bits(result.cpu(), step(eager).cpu())
    assert torch.equal(cache.tokens, ids.cpu())
    if family == PLAIN:
        with pytest.raises(ValueError, match=r"alone.*recapture=True"):
            cache.streams[0].truncate(3)


@pytest.mark.parametrize("padded", [False, True])
def test_a_models_eager_step_does_not_wait(padded):
    model, ids = model_of(), prompt(43, batch=2).cuda()
    ids[0, : 9 * padded] = 0
    cache = StreamingCache(model, **SPARSE)

    def call(start, end):
        mask = {"attention_mask": ids[:, :end] != 0} if padded else {}
        with card.counting() as counts:
            model(ids[:, start:end], past_key_values=cache, **mask)
        return counts.waited_at

    assert call(0, 40) or not padded  # a prompt's mask is read
    assert not any(call(position, position + 1) for position in range(40, 43))


def test_a_graph_of_drafts_outlives_other_shapes_and_rejections_launch_nothing():
    qkv = random_qkv(420, backend="triton")
    ours, theirs = (packed_cache(2, 512, backend="triton", **SPARSE) for _ in range(2))
    inputs = pack([part(qkv, 0, 6)])
    with ours.passing([], 2, 3) as plan:
        ours.attend(plan, 0, *inputs)
        graph, out = captured(lambda: ours.attend(plan, 0, *inputs))
    for cache in (ours, theirs):
        cache.admit(0, {0: filled(qkv, 396, **SPARSE)._snapshots()[0]})
    for count in (2, 3, 3):  # a group is sealed at 400
        draft = next_tokens(ours, 0, qkv, count)
        for target, new in zip(inputs, pack([draft], 6 - count), strict=True):
            target.copy_(new)
        with ours.passing([(0, count)], 2, 3):
            graph.replay()
        assert same_bits(
            out[:count].transpose(0, 1)[None].cpu(), run_pass(theirs, {0: draft})[0].cpu()
        )
        groups, length = ours.layers[0].store.groups[0], ours.length(0)
        with card.counting() as counts:
            ours.truncate(0, length - 2)
        assert bool(counts.operators) == (length - 2 < 400 <= length) and not counts.waits
        assert ours.layers[0].store.groups[0] == groups
        theirs.truncate(0, length - 2)
        for cache in (ours, theirs):
            run_pass(cache, {0: next_tokens(cache, 0, qkv, 1)})
    ours.check()


def test_layers_on_two_gpus_make_a_cache_on_each():
    cache = StreamingCache(model_of(device="cpu", num_hidden_layers=3), **SPARSE)
    for stream, device in zip(cache.streams.values(), ("cuda:0", "cuda:1", "cuda:1"), strict=True):
        stream.append(*torch.randn(2, 1, 2, 100, 32).to(device))
    cache.reserve(120)
    cache.crop(-30)
    assert [list(rows.cache.layers) for rows in cache.contents.rows] == [[0], [1, 2]]
    for stream in cache.streams.values():
        stream._check()
        assert stream.length == 70

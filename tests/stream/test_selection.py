import pytest
import torch

from kvstream_torch import KVStream
from kvstream_torch._stream.scratch import Scratch
from tests.helpers import (
    BACKENDS,
    FAST_BACKENDS,
    decode,
    dense_attention,
    filled,
    part,
    random_qkv,
    relative_error,
    same_bits,
)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("generated", [False, True])
def test_a_key_that_matters_is_found_whether_prefilled_or_generated(backend, generated):
    q, k, v = qkv = random_qkv(1500, members=1, dim=64, backend=backend)
    k[:, :, 400] = 2.5 * q[:, :, -1]
    stream = filled(qkv, 100 if generated else 1499, budget=256)
    out = decode(stream, qkv)[:, :, -1:]
    assert relative_error(out, dense_attention(q[:, :, -1:], k, v)) < 0.03


@pytest.mark.parametrize("backend", BACKENDS)
def test_tied_scores_keep_the_first_tokens_and_the_budget(backend):
    q, k, v = random_qkv(465, heads=1, backend=backend)
    k.zero_(), v.zero_()
    v[:, :, :16] = 1
    stream = filled((q, k, v), 464, budget=256, backend=backend)
    out = decode(stream, (q, k, v))
    torch.testing.assert_close(out, torch.full_like(out, 16 / 465))
    assert stream.stats().lookups == 10


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_each_query_of_a_draft_gives_what_it_gives_alone(backend):
    qkv = random_qkv(760, backend=backend)
    alone, drafted = (decode(filled(qkv, 600, budget=256), qkv, size) for size in (1, 16))
    assert same_bits(alone, drafted)


def drifting(tokens):
    """Queries that change slowly, as a real model's do."""
    q, k, v = random_qkv(tokens, dim=64)
    for position in range(1, tokens):
        q[:, :, position] = 0.9 * q[:, :, position - 1] + 0.436 * q[:, :, position]
    return 2 * q, k, v


def test_stickiness_and_forecast_each_cut_misses():
    qkv, misses = drifting(4300), []
    for stickiness, evict in ((1, "clock"), (4, "clock"), (4, "forecast")):
        stream = filled(qkv, 4000, budget=512, resident=1024, stickiness=stickiness, evict=evict)
        decode(stream, qkv)
        misses.append(stream.stats().misses)
    assert misses[0] > 1.5 * misses[1] > 1.5 * misses[2]


@pytest.mark.parametrize("budget", [256, 1024, 4096])
def test_coverage_estimates_the_share_of_attention_that_was_selected(budget):
    q, k, _ = qkv = random_qkv(2010, dim=64)
    stream, calls, shares = filled(qkv, 2000, budget=budget), [], []
    stream.register_select_hook(calls.append)
    decode(stream, qkv)
    for cells, call in enumerate(calls, 2001):
        mass = (q[0, :, cells - 1].view(2, 2, 64) @ k[0, :, :cells].mT / 8).softmax(-1).mean(1)
        stored = mass[:, 16:1936].unflatten(1, (-1, 16)).sum(-1)  # [heads, pages]
        shares.append(1 - stored.scatter(1, call.pages[0].long(), 0).sum(1))
    assert stream.stats().coverage == pytest.approx(float(torch.cat(shares).mean()), abs=0.005)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("page", [4, 16, 64])
@pytest.mark.parametrize("stickiness", [1, 4])
def test_the_sample_keeps_the_balance_between_one_key_and_a_diffuse_tail(backend, page, stickiness):
    """One cell has about half of the attention, and channel 0 of the output says how much."""
    q, k, v = qkv = random_qkv(8032, members=1, dim=64, backend=backend)
    aim = 8 * torch.nn.functional.normalize(q[:, :, :1], dim=-1)
    q.mul_(0.3).add_(aim)
    k[:, :, 3000:3001], v[..., 0], v[:, :, 3000, 0] = 1.2 * aim, 0, 1
    stream = filled(qkv, 8000, budget=1024, page=page, stickiness=stickiness)
    expected = dense_attention(q[:, :, 8000:], k, v)
    assert relative_error(decode(stream, qkv)[..., 0], expected[..., 0]) < 0.05


def test_a_higher_threshold_takes_fewer_pages_down_to_the_minimum():
    qkv = random_qkv(16_100, heads=1, members=1, dim=64)
    pages = [pages_per_query(qkv, 16_090, budget=4096, threshold=t)[0] for t in (0, 0.004, 0.2)]
    assert pages[0] > 249 and 128 < pages[1] < 240 and pages[2] == 128


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_a_head_whose_scores_spread_widely_takes_more_pages(backend):
    q, k, _ = qkv = random_qkv(4241, heads=1, members=1, dim=64, backend=backend)
    aim, noise, pages = 8 * q[:, :, -1:] / q[:, :, -1].square().sum(), k.clone(), []
    for gap in (4, 10):  # in logits
        k[:, :, :2064] = noise[:, :, :2064] - gap * aim
        pages.append(pages_per_query(qkv, 4240, budget=1024, threshold=0.2)[0])
    assert pages == [32, 58]  # the minimum, or the budget


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_padding_is_as_if_absent(backend):
    qkv = random_qkv(700, batch=3, backend=backend)
    mask = torch.ones(3, 700, dtype=torch.bool, device=qkv[0].device)
    mask[1, :137] = mask[1, 300:310] = mask[1, 650] = mask[2] = False
    for tensor in qkv:
        tensor.masked_fill_(~mask[:, None, :, None], torch.nan)
    stream, alone = (KVStream(2, 32, budget=256) for _ in range(2))
    for start, end in [(0, 200), (200, 600), *((i, i + 4) for i in range(600, 700, 4))]:
        out, real = stream(*part(qkv, start, end), mask=mask[:, start:end]), mask[1, start:end]
        expected = alone(*(tensor[1:2, :, real] for tensor in part(qkv, start, end)))
        assert same_bits(out[1:2, :, real], expected)
        assert out.isfinite().all() and not out[2].any()
    assert stream.length == 700


def pages_per_query(qkv, tokens, **options):
    stream = filled(qkv, tokens, **options)
    decode(stream, qkv)
    stats = stream.stats()
    return stats.lookups / qkv[1].shape[1] / (qkv[1].shape[2] - tokens), stats.coverage


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_the_threshold_takes_what_a_head_needs_between_the_minimum_and_the_budget(backend):
    q, k, _ = qkv = random_qkv(4241, heads=1, members=1, dim=64, backend=backend)
    options = {"budget": 1024, "threshold": 0.002}
    assert pages_per_query(qkv, 4240, **options)[0] == 58  # flat: each page holds 0.004
    for heavy, expected in ((3, {32}), (45, {46, 47})):  # and a sample of the light ones
        for page in range(heavy):
            k[:, :, 16 + 80 * page : 32 + 80 * page] = q[:, :, -1:]
        pages, coverage = pages_per_query(qkv, 4240, **options)
        assert pages in expected and coverage > 0.9
    assert pages_per_query(qkv, 4240, budget=1024, threshold=0)[0] == 58


@pytest.mark.parametrize("page", [4, 16])
def test_a_flat_head_keeps_its_budget_however_thin_its_pages_become(page):
    qkv = random_qkv(100_049, heads=1, members=1, dim=16)
    options = {"budget": 4096, "threshold": 0.0003, "page": page}
    assert pages_per_query(qkv, 100_048, **options)[0] == (4096 - 81) // page


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_a_key_is_found_at_any_depth(backend):
    q, k, v = qkv = random_qkv(20_016, heads=1, members=4, dim=64, backend=backend)
    for token in range(16):
        k[:, :, 100 + 1237 * token] = 3 * q[:, token % 4, None, 20_000 + token]
    out = decode(filled(qkv, 20_000, budget=512), qkv)
    expected = dense_attention(q[:, :, 20_000:], k, v)
    for token in range(16):
        assert relative_error(out[:, token % 4, token], expected[:, token % 4, token]) < 0.05


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_drafts_threads_and_capacity_change_no_bit(backend):
    qkv = random_qkv(8400, members=5, backend=backend)
    qkv[1][:, :, 8200:, 0] *= 30  # the group that is sealed at 8336 has a gain
    options, threads = {"budget": 512, "threshold": 0.002}, torch.get_num_threads()
    alone = decode(filled(qkv, 8300, **options), qkv)
    roomy = filled(qkv, 8300, **options)
    roomy.reserve(40_000)
    torch.set_num_threads(3 if threads == 1 else 1)
    try:
        assert same_bits(decode(roomy, qkv, 16), alone)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dim", [64, 192])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_rounding_a_sampling_query_to_16_bits_adds_little_and_keeps_a_nan(dim, softcap):
    q, _, _ = qkv = random_qkv(1001, heads=1, members=5, dim=dim)
    q[:, 0] *= 4
    ours, exact = (
        decode(filled(qkv, 1000, budget=512, page=32, backend=backend), qkv, softcap=softcap)
        for backend in ("cpu", "reference")
    )
    assert relative_error(ours, exact) < 1e-3
    q[:, 4, :, 7] = torch.nan
    out = decode(filled(qkv, 1000, budget=512), qkv, softcap=softcap)
    assert out[:, 4].isnan().all() and out[:, :4].isfinite().all()


@pytest.mark.parametrize("given", [{"tail": "drop"}, {"scan": "full"}, {"selector": "MinMax"}])
def test_a_removed_option_is_refused_by_name(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))}.* has been removed"):
        KVStream(2, 32, **given)


def test_layers_that_share_scratch_keep_their_bits_and_free_what_they_outgrow():
    inputs, scratch = [random_qkv(1100) for _ in range(2)], Scratch()
    streams = [filled(qkv, 1000, budget=256) for qkv in inputs]
    selectors = [stream._layer.selector for stream in streams]
    for selector in selectors:
        selector.scratch = scratch
    outputs = [
        [stream(*part(qkv, at, at + 1)) for stream, qkv in zip(streams, inputs, strict=True)]
        for at in range(1000, 1100)
    ]
    for qkv, own in zip(inputs, zip(*outputs, strict=True), strict=True):
        assert same_bits(torch.cat(own, 2), decode(filled(qkv, 1000, budget=256), qkv))
    assert selectors[0].device_bytes() > 5 * selectors[1].device_bytes()
    for stream, qkv in zip(streams, inputs, strict=True):
        stream.reserve(20_000)
        stream(*part(qkv, 0, 1))
    assert len(scratch) == 1

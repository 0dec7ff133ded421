"""prefill="stepwise": a long input, attended as decoding would attend it."""

import pytest
import torch

from kvstream_torch import KVStream
from tests.helpers import FAST_BACKENDS, SPARSE, decode, filled, part, random_qkv, same_bits

STEPWISE = SPARSE | {"prefill": "stepwise"}


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("options", [{}, {"format": "q4", "resident": 16}])
def test_it_gives_the_bits_of_decoding_and_leaves_the_pool_alone(backend, options):
    qkv = random_qkv(620, batch=2, backend=backend)
    real = torch.rand(2, 620, device=qkv[0].device) > 0.1
    scoring, decoding = (KVStream(2, 32, **STEPWISE | options) for _ in range(2))
    expected = torch.cat(
        [decoding(*part(qkv, at, at + 1), mask=real[:, at : at + 1]) for at in range(620)], 2
    )
    selections = []
    with scoring.register_select_hook(selections.append):
        for start, end in ((0, 410), (410, 615)):
            out = scoring(*part(qkv, start, end), mask=real[:, start:end])
            assert same_bits(out, expected[:, :, start:end])
    assert not selections and not scoring.stats().lookups
    assert same_bits(scoring(*part(qkv, 615), mask=real[:, 615:]), expected[:, :, 615:])
    scoring._check()


def test_with_no_budget_it_is_dense():
    qkv = random_qkv(600)
    outputs = (
        decode(KVStream(2, 32, budget=None, prefill=mode), qkv, 300)
        for mode in ("stepwise", "dense")
    )
    assert same_bits(*outputs)


@pytest.mark.parametrize("queries", [300, 21, 1])
def test_a_layer_that_shares_the_keys_selects_for_itself(queries):
    q, k, v = random_qkv(700)
    own = torch.randn_like(q)
    stream = filled((q, k, v), 400, **STEPWISE)
    new, unset = part((k, v), 400), [None] * 5
    stream._attend(q[:, :, 400:], new, *unset, reader=0)
    out = stream._attend(own[:, :, -queries:], new, *unset, reader=1)
    assert same_bits(out, decode(filled((own, k, v), 700 - queries, **STEPWISE), (own, k, v)))
    assert stream.length == 700
    stream._check()

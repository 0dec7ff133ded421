"""Whole histories on the Triton kernels, beside the reference: several KV heads and padded rows."""

import pytest
import torch

from kvstream_torch import KVStream
from tests.helpers import device_of, part, random_qkv, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("heads", "length", "options"),
    [(3, 142, {"budget": None, "format": "q4"}), (2, 270, {"budget": 256, "evict": "lrfu"})],
)
def test_padding_rollback_and_reorder(heads, length, options):
    """The first row is two cells short of a seal. Pools are too small, so pages move."""
    qkv = random_qkv(length + 7, batch=2, heads=heads, dim=16)
    real = torch.ones(2, length + 7, dtype=torch.bool)
    real[1, :70] = real[1, length + 1] = False

    def play(backend):
        stream, outputs = KVStream(heads, 16, backend=backend, resident=32, page=32, **options), []
        inputs, mask = [x.to(device_of(backend)) for x in qkv], real.to(device_of(backend))

        def step(start, end):
            rows = slice(stream._batch)
            given = (tensor[rows] for tensor in part(inputs, start, end))
            outputs.append(stream(*given, mask=mask[rows, start:end]))
            stream._check()

        stream.append(*part(inputs, 0, length)[1:], mask[:, :length])
        step(length, length + 2)
        stream.truncate(length + 1)  # back across the seal
        stream.reorder([1, 0])
        step(length + 5, length + 6)  # the other row seals it anew
        stream.reorder([1])
        step(length + 6, length + 7)
        return outputs, stream.stats()

    (ours, stats), (expected, expected_stats) = play("triton"), play("reference")
    assert max(map(relative_error, ours, expected)) < 1e-4
    assert (stats.lookups, stats.misses) == (expected_stats.lookups, expected_stats.misses)
    assert stats.overflows

"""The prefill kernels against their references, on the same inputs."""

from dataclasses import replace

import pytest
import torch

from kvstream_torch.kernels.backend import load_kernels
from tests.helpers import TRITON, device_of, filled, part, random_qkv, relative_error

CASES = {  # dtype, head size, query heads for each KV head, options
    "int8": (torch.float32, 80, 3, {}),
    "fp16": (torch.float16, 32, 1, {"page": 4}),
    "bf16": (torch.bfloat16, 48, 2, {"page": 64, "selector": "minmax"}),
    "fp8": (torch.bfloat16, 64, 5, {"page": 32}),
    "q4": (torch.float16, 80, 2, {"page": 8}),
    "k8v4": (torch.float16, 64, 2, {"selector": None}),
}
PAST, TOKENS = 400, 36


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize("format", CASES)
def test_each_kernel_of_a_prefill(backend, format, monkeypatch):
    dtype, dim, members, options = CASES[format]
    heads = 2 if backend == "cpu" or format in ("fp16", "k8v4") else 1
    qkv = random_qkv(PAST + TOKENS, 1, heads, members, dim, dtype, backend)
    stream = filled(qkv, PAST, backend=backend, format=format, budget=256, **options)
    ours, reference, compared = load_kernels(backend), load_kernels("reference"), []
    tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    if backend == "triton":
        monkeypatch.setattr("kvstream_torch.kernels.triton.attend_tiles._STAGE_BYTES", 30_000)

    def weigh_tiles(*args):
        weights = ours.weigh_tiles(*args)
        compared.append(relative_error(weights, reference.weigh_tiles(*args)) < 10 * tolerance)
        return weights

    def attend_tiles(store, query, tiles, chosen, out):
        chosen = chosen & (torch.rand(chosen.shape, device=chosen.device) < 0.4)
        tiles.boosts = 4 * torch.rand(chosen.shape, device=chosen.device)
        own, expected = (
            slice(tiles.spans[0].start, tiles.spans[-1].end),
            out.fill_(torch.nan).clone(),
        )
        ours.attend_tiles(store, query, tiles, chosen, out)
        reference.attend_tiles(store, query, tiles, chosen, expected)
        compared.append(relative_error(out[own], expected[own]) < tolerance)

    stream._rows.layer.store.kernels = replace(
        ours, weigh_tiles=weigh_tiles, attend_tiles=attend_tiles
    )
    extras = {
        "int8": {"sinks": 5 + torch.randn(heads * members).to(device_of(backend))},
        "fp16": {"softcap": 3.0},
        "k8v4": {"indices": torch.randint(-1, 436, (1, heads, TOKENS, 20)).to(device_of(backend))},
    }
    stream(*part(qkv, PAST), **extras.get(format, {}))
    assert compared == [True] * (1 if format == "k8v4" else 2)

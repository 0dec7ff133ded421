"""Compiling a job's kernels ahead of it, by taking a scratch stream through the job's stages."""

import warnings
from dataclasses import asdict, replace
from typing import NamedTuple

import torch

from .._base.options import Options
from ..kernels.layout import MAX_QUERIES, Layout
from .backends import choose_backend
from .stream import KVStream

# Past all three of these, a longer context runs no kernel that a shorter one does not: a prompt's
# scan has gained its first pass, and a dense prefill no longer expands the past for PyTorch.
_LONG_BUDGETS, _LONG_TOKENS, _LONG_BYTES = 9, 2**15, 2**27
# Tokens, whether a mask comes with them, and whether much of the prompt follows: an early chunk,
# the last chunk, a draft and two decode steps.
_CHUNKS = ((3 * MAX_QUERIES, False, True), (3 * MAX_QUERIES, False, False))
_CALLS = (*_CHUNKS, (2, False, False), (1, False, False), (1, True, False))
_APPENDED = 4096  # tokens at a time
_MORE_PROMPT = 8192  # tokens; more than a prompt's ending


class AttentionShape(NamedTuple):
    """All that a layer's kernels are specialised on, beside the options and the dtype."""

    kv_heads: int
    query_heads: int
    head_dim: int
    indexed: bool = False  # the model's own indexer names the positions to attend to
    softcap: bool = False
    sinks: torch.dtype | None = None
    latent: int = 0  # how many of a key's first channels are its value; 0 if values are stored

    def layout(self, options: Options) -> Layout:
        return self.options(options).layout(self.head_dim, self.latent)

    def options(self, options: Options) -> Options:
        return replace(options, selector=None) if self.indexed else options


@torch.inference_mode()
def warm_up(
    options: Options, shape: AttentionShape, dtype: torch.dtype, device: torch.device, tokens: int
) -> None:
    """Runs every kernel that such a layer needs for up to `tokens` tokens, in any batch size."""
    if not _compiles(options, device):
        return
    with warnings.catch_warnings(action="ignore"):  # the job's own streams give them
        stream = KVStream(1, 1, **asdict(shape.options(options)))
    stream._adopt_shape(shape.kv_heads, shape.head_dim, shape.latent)

    def zeros(heads: int, count: int) -> torch.Tensor:
        return torch.zeros(1, heads, count, shape.head_dim, dtype=dtype, device=device)

    token_bytes = 2 * shape.kv_heads * shape.head_dim * dtype.itemsize
    long = max(_LONG_BUDGETS * options.limit, _LONG_TOKENS, _LONG_BYTES // token_bytes)
    softcap = 30.0 if shape.softcap else None
    sinks = (
        torch.zeros(shape.query_heads, dtype=shape.sinks, device=device) if shape.sinks else None
    )
    for past in (0, min(tokens, long)):
        while stream.length < past:
            kv = zeros(shape.kv_heads, min(past - stream.length, _APPENDED))
            stream.append(kv, kv[..., : shape.latent or None])
        for count, masked, more_prompt in _CALLS:
            stream._prompt_length = stream.length + _MORE_PROMPT if more_prompt else None
            q, kv = zeros(shape.query_heads, count), zeros(shape.kv_heads, count)
            indices = q.new_zeros(1, count, 1, dtype=torch.int32) if shape.indexed else None
            mask = q.new_ones(1, count, dtype=torch.bool) if masked else None
            values = kv[..., : shape.latent or None]
            stream(q, kv, values, mask=mask, indices=indices, softcap=softcap, sinks=sinks)


def _compiles(options: Options, device: torch.device) -> bool:
    """The PyTorch kernels do not, nor does Triton's interpreter, which is what runs off a GPU."""
    backend = choose_backend(options.backend, device)
    return backend == "cpu" or (backend == "triton" and device.type == "cuda")

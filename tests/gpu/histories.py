"""A short life of one stream that reaches every kernel, for compiling them and for running them."""

from typing import NamedTuple

import torch

from kvstream_torch import KVStream

KV_HEADS = 2


class Case(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    head_dim: int = 128
    members: int = 4  # query heads for each KV head
    options: dict | None = None
    latent: int = 0
    extras: bool = False  # a softcap, sinks and a mask

    def __str__(self):
        return f"{self.dtype} {self.members} x {self.head_dim} {self.options or ''}"


def play(case, device, pasts, chunks, **options):
    """After each of `pasts` more tokens come the chunks, in new strides and alignments. Returns
    the outputs and the stream. Each query seeks one old key, so light pages hardly count."""
    options |= case.options or {}
    random, outputs, keys = torch.Generator().manual_seed(0), [], []
    stream = KVStream(KV_HEADS, 1, **options)
    stream._adopt_shape(KV_HEADS, case.head_dim, case.latent)

    def keys_and_values(tokens):
        k, v = torch.randn(2, 1, KV_HEADS, tokens, case.head_dim, generator=random)
        keys.append(k)
        k, v = k.to(device, case.dtype), v.to(device, case.dtype)
        return k, k[..., : case.latent] if case.latent else v

    def view(values, offset):
        wide = values.new_zeros(*values.shape[:-1], (1 + offset) * values.shape[-1], device=device)
        return wide[..., offset :: 1 + offset].copy_(values)

    for turn, past in enumerate(pasts):
        stream.append(*keys_and_values(past))
        for tokens in chunks:
            # The first chunk is early in a prompt, whose ending would take more pages.
            stream._prompt_length = stream.length + 100_000 if not outputs else None
            offset, extras = turn % 2, {}
            sought = torch.randint(stream.length, (1,), generator=random).expand(tokens)
            q = torch.cat(keys, 2)[:, :, sought].repeat_interleave(case.members, 1)
            q = q * 14 / case.head_dim**0.5 + 0.1 * torch.randn(q.shape, generator=random)
            if "selector" in options and options["selector"] is None:
                named = (sought[None, :, None] + torch.arange(16 + offset)) % stream.length
                extras["indices"] = named.int().to(device)
            if case.extras:
                extras["softcap"] = 30.0
                extras["sinks"] = torch.ones(q.shape[1] + offset, device=device)[offset:]
                extras["mask"] = torch.ones(1, tokens + offset, device=device).bool()[:, offset:]
            q = view(q.to(case.dtype), offset)
            outputs.append(stream(q, *keys_and_values(tokens), **extras))
    return outputs, stream

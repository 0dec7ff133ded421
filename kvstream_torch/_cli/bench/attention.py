"""One layer's whole decode step, beside the fastest dense attention that PyTorch offers."""

import argparse
import re
from dataclasses import asdict

import torch
from torch.nn.functional import scaled_dot_product_attention

from ..._base.options import Options
from ..._stream.stream import KVStream
from .timing import Bench, Contender, Usage, streamed_usage

_FILL = 8192  # tokens drawn at a time


class AttentionBench(Bench):
    def __init__(self, args: argparse.Namespace, options: Options) -> None:
        super().__init__(args, options, peers=["dense"])
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", args.attention.lower())):
            raise ValueError(f"--attention must look like 4x4x64, not {args.attention!r}")
        self.heads, self.members, self.head_dim = map(int, match.groups())
        self.subject = f"one attention layer of {match[0]}"

    def contender(self, name: str, context: int) -> Contender:
        return (
            self._streamed(self.ours[name], context) if name in self.ours else self._dense(context)
        )

    def _streamed(self, options: Options, context: int) -> Contender:
        stream = KVStream(self.heads, self.head_dim, **asdict(options))
        stream.reserve(context + self.steps)
        for start in range(0, context, _FILL):
            stream.append(*self._random(2, 1, self.heads, min(_FILL, context - start)))
        inputs = self._inputs()
        return Contender(
            lambda: stream(*inputs.pop()), lambda: streamed_usage([stream], self.steps)
        )

    def _dense(self, context: int) -> Contender:
        """A preallocated cache. A KV head's queries are folded into one short sequence, so that
        its keys and values are read once."""
        size = 2 * self.heads * (context + self.steps) * self.head_dim * self.dtype.itemsize
        self.check_room(size)
        keys, values = self._random(2, 1, self.heads, context + self.steps)
        inputs = self._inputs()

        def step() -> torch.Tensor:
            q, k, v = inputs.pop()
            end = keys.shape[2] - len(inputs)
            keys[:, :, end - 1 : end], values[:, :, end - 1 : end] = k, v
            folded = q.view(1, self.heads, self.members, self.head_dim)
            return scaled_dot_product_attention(folded, keys[:, :, :end], values[:, :, :end])

        return Contender(step, lambda: Usage(size, 0, size))

    def _inputs(self) -> list[tuple[torch.Tensor, ...]]:
        heads = (self.heads * self.members, self.heads, self.heads)
        return [tuple(self._random(1, count, 1) for count in heads) for _ in range(self.steps)]

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, self.head_dim, dtype=self.dtype, device=self.device)

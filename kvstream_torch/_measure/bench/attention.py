"""One layer's whole decode step, beside the fastest dense attention that PyTorch offers."""

import re
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..._base.options import Options
from ..._stream.stream import KVStream
from .entrants import OURS, Entrant
from .steps import Contender, Usage, streamed_usage
from .timing import check_room, growing_attention

_FILL = 8192  # tokens drawn at a time


@dataclass(frozen=True)
class RandomLayer:
    heads: int
    members: int  # query heads for each KV head
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def parse(cls, shape: str, dtype: torch.dtype, device: torch.device) -> Self:
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", shape.lower())):
            raise ValueError(f"--attention must look like 4x4x64, not {shape!r}")
        heads, members, head_dim = map(int, match.groups())
        return cls(heads, members, head_dim, dtype, device)

    def __str__(self) -> str:
        return f"one attention layer of {self.heads}x{self.members}x{self.head_dim}"

    def qkv(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        k, v = self.kv(tokens)
        return self._random(1, self.heads * self.members, tokens), k, v

    def kv(self, tokens: int) -> Tensor:
        return self._random(2, 1, self.heads, tokens)

    def stream(self, options: Options, context: int, room: int) -> KVStream:
        stream = KVStream(self.heads, self.head_dim, **asdict(options))
        stream.reserve(context + room)
        for start in range(0, context, _FILL):
            stream.append(*self.kv(min(_FILL, context - start)))
        return stream

    def contender(self, entrant: Entrant, context: int, steps: int) -> Contender:
        inputs = [self.qkv(1) for _ in range(steps)]
        if entrant.kind != OURS:
            return self._dense(context + steps, inputs)
        stream = self.stream(entrant.options, context, steps)
        return Contender(
            lambda: stream(*inputs.pop()),
            lambda: streamed_usage([stream._layer], stream.length, steps),
        )

    def empty(self, floor: Entrant, steps: int) -> None:
        return None

    def _dense(self, room: int, inputs: list[tuple[Tensor, Tensor, Tensor]]) -> Contender:
        """A preallocated cache. A KV head's queries are folded into one short sequence, so that
        its keys and values are read once."""
        size = 2 * self.heads * room * self.head_dim * self.dtype.itemsize
        check_room(size, self.device)
        keys, values = self.kv(room)

        def step() -> Tensor:
            q, k, v = inputs.pop()
            end = room - len(inputs)
            keys[:, :, end - 1 : end], values[:, :, end - 1 : end] = k, v
            folded = q.view(1, self.heads, self.members, self.head_dim)
            with growing_attention(self.device):
                return scaled_dot_product_attention(folded, keys[:, :, :end], values[:, :, :end])

        return Contender(step, lambda: Usage(size, 0, size))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(*shape, self.head_dim, dtype=self.dtype, device=self.device)

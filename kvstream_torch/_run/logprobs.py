"""Log probabilities: worked out on the device, and read on the host with the rest of a pass."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Logprobs(NamedTuple):
    """At one position, before any penalty, temperature or constraint."""

    own: float
    likeliest: Sequence[tuple[int, float]]

    @classmethod
    def read(cls, line: Sequence[float]) -> Self:
        """From a line of `with_logprobs`."""
        own, count = line[1], len(line) // 2 - 1
        if math.isnan(own):
            raise FloatingPointError("the model's logits are not finite; try another dtype")
        return cls(own, list(zip(map(int, line[2 : 2 + count]), line[2 + count :], strict=True)))


def with_logprobs(tokens: Tensor, logits: Tensor, alternatives: int | None) -> Tensor:
    """A float32 line for each token, which holds any id exactly: the token, and if `alternatives`
    is given its log probability, the likeliest tokens and theirs."""
    columns = [tokens[:, None]]
    if alternatives is not None:
        logprobs = logits.float().log_softmax(1)
        best = logprobs.topk(min(alternatives, logprobs.shape[1]))
        columns += [logprobs.gather(1, tokens[:, None].clamp(min=0)), best.indices, best.values]
    return torch.cat([column.float() for column in columns], 1)


def fetch_tables(tables: Sequence[Tensor | None]) -> list[list[list[float]]]:
    """All of a pass's tables, with one wait for the device."""
    present = [table.flatten() for table in tables if table is not None]
    flat = iter(torch.cat(present).tolist() if present else ())
    shapes = ((0, 0) if table is None else table.shape for table in tables)
    return [[list(islice(flat, width)) for _ in range(lines)] for lines, width in shapes]

"""Checks on this machine that the pool changes no bit, and that the bits are near exact attention.

Two workloads run for each format and policy. In one the caller's indices select, so that the pool
overflows. In the other the stream selects, in prefill and in decoding, among keys with topics.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, scaled_dot_product_attention

from .._base.options import MIN_BUDGET
from .._stream.stats import Stats
from .._stream.stream import KVStream
from .._stream.warm_up import AttentionShape

POOL_SHARE = 8  # of the context; several queries at once overflow the pool
_SELECTED_SHARE = 16
_HEADS, _MEMBERS, _HEAD_DIM, _MOST_QUERIES = 2, 2, 64, 8
SHAPES = [AttentionShape(_HEADS, _HEADS * _MEMBERS, _HEAD_DIM, own) for own in (True, False)]
_RUN = 16  # neighbouring positions that are selected together
_PREFILLS = (200, 40)  # tokens in the long calls

# Relative errors against exact attention, which catch kernels that are wrong in every pool alike.
_ERROR_LIMITS = {"int8": 0.02, "fp16": 0.002, "bf16": 0.01, "fp8": 0.08, "q4": 0.25, "k8v4": 0.2}
_PEAKED = 2.5  # how much more a query errs when a few keys have all its attention


@dataclass(frozen=True)
class Case:
    format: str
    evict: str
    lookups: int  # these three and `error` are of the caller's indices
    misses: int
    overflows: int
    error: float | None  # None when it is not finite
    selection_error: float | None  # of the worst decode call
    prefill_error: float | None  # of the worst prefill call
    identical: bool
    passed: bool


class _Probe(NamedTuple):
    q: Tensor
    indices: Tensor | None


def check_parity(
    formats: Sequence[str],
    policies: Sequence[str],
    backend: str,
    context: int,
    calls: int,
    seed: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[Case]:
    rng = torch.Generator().manual_seed(seed)
    indexed, topical = (
        _Workload(context, *make(context, calls, rng), dtype, device)
        for make in (_indexed, _topical)
    )
    for format in formats:
        shared = {"format": format, "backend": backend}
        whole = [load.play(resident=load.length, **shared)[0] for load in (indexed, topical)]
        error = _error(torch.cat(whole[0], 2), torch.cat(indexed.exact, 2))
        errors = [_error(*pair) for pair in zip(whole[1], topical.exact, strict=True)]
        prefill, decoding = max(errors[: len(_PREFILLS)]), max(errors[len(_PREFILLS) :])
        limit = _ERROR_LIMITS[format] + 2 * torch.finfo(dtype).eps
        accurate = error < limit and max(decoding, prefill) < _PEAKED * limit
        for evict in policies:
            pool = {"resident": context // POOL_SHARE, "evict": evict}
            (outputs, stats), (more, _) = (w.play(**pool, **shared) for w in (indexed, topical))
            identical = all(map(_same_bits, outputs + more, whole[0] + whole[1]))
            yield Case(
                format=format,
                evict=evict,
                lookups=stats.lookups,
                misses=stats.misses,
                overflows=stats.overflows,
                error=_finite(error),
                selection_error=_finite(decoding),
                prefill_error=_finite(prefill),
                identical=identical,
                passed=identical and accurate,
            )


def budget_for(context: int) -> int:
    return max(context // _SELECTED_SHARE, MIN_BUDGET)


def _indexed(context: int, calls: int, rng: torch.Generator) -> tuple[list[_Probe], Tensor]:
    """Each query names the newest positions, and as many again in runs drawn uniformly."""
    made, length, half = [], context, context // _SELECTED_SHARE // 2
    for call in range(calls):
        queries = call % _MOST_QUERIES + 1
        recent = length + torch.arange(queries)[:, None] - torch.arange(half)
        starts = torch.randint(context // _RUN, (queries, half // _RUN, 1), generator=rng)
        uniform = (starts * _RUN + torch.arange(_RUN)).flatten(1)
        q = torch.randn(1, _HEADS * _MEMBERS, queries, _HEAD_DIM, generator=rng)
        made.append(_Probe(q, torch.cat([recent, uniform], 1)[None]))
        length += queries
    return made, torch.randn(2, 1, _HEADS, length, _HEAD_DIM, generator=rng)


def _topical(context: int, calls: int, rng: torch.Generator) -> tuple[list[_Probe], Tensor]:
    """The keys of a run share a direction, and a call's queries point along one run's. Exact
    attention goes almost wholly to that run, so a selection that misses it errs by about 100%."""
    sizes = [*_PREFILLS, *(call % _MOST_QUERIES + 1 for call in range(calls))]
    kv = torch.randn(2, 1, _HEADS, context + sum(sizes), _HEAD_DIM, generator=rng)
    topics = normalize(torch.randn(_HEADS, context // _RUN, _HEAD_DIM, generator=rng), dim=-1)
    topics *= _HEAD_DIM**0.5
    kv[0] *= 0.3
    kv[0, 0, :, : context // _RUN * _RUN] += topics.repeat_interleave(_RUN, 1)
    made = []
    for size in sizes:
        topic = topics[:, int(torch.randint(topics.shape[1], (), generator=rng))]
        noise = torch.randn(1, _HEADS * _MEMBERS, size, _HEAD_DIM, generator=rng)
        made.append(_Probe(2 * topic.repeat_interleave(_MEMBERS, 0)[:, None] + 0.3 * noise, None))
    return made, kv


class _Workload:
    def __init__(
        self,
        context: int,
        calls: list[_Probe],
        kv: Tensor,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.context, self.length = context, kv.shape[3]
        self.kv = kv.to(device, dtype)
        self.calls = [
            _Probe(q.to(device, dtype), indices if indices is None else indices.to(device))
            for q, indices in calls
        ]
        self.options: dict[str, Any] = {"selector": None}
        if calls[0].indices is None:
            self.options = {"budget": budget_for(context), "prefill": "sparse"}
        self.exact = [self._exact(*call) for call in self._spans()]

    def play(self, **options: Any) -> tuple[list[Tensor], Stats]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "resident=.* is below the budget")
            stream = KVStream(_HEADS, _HEAD_DIM, **self.options, **options)
        stream.append(*self.kv[..., : self.context, :])
        outputs = [
            stream(q, *self.kv[..., span, :], indices=indices) for q, indices, span in self._spans()
        ]
        return outputs, stream.stats()

    def _exact(self, q: Tensor, indices: Tensor | None, span: slice) -> Tensor:
        k, v = self.kv[..., : span.stop, :].float().repeat_interleave(_MEMBERS, 2)
        seen = q.new_ones(q.shape[2], span.stop, dtype=torch.bool).tril(span.start)
        if indices is not None:
            seen = torch.zeros_like(seen).scatter(1, indices[0], True)
        return scaled_dot_product_attention(q.float(), k, v, seen)

    def _spans(self) -> Iterator[tuple[Tensor, Tensor | None, slice]]:
        end = self.context
        for q, indices in self.calls:
            start, end = end, end + q.shape[2]
            yield q, indices, slice(start, end)


def _error(actual: Tensor, exact: Tensor) -> float:
    return float(((actual.float() - exact).norm() / exact.norm()).nan_to_num(math.inf, math.inf))


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))

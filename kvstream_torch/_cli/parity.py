"""kvstream parity"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._base.options import Options
from .._measure.hardware import choose_device, choose_dtype, describe
from .._stream.backends import choose_backend
from .._stream.stats import Stats
from .._stream.stream import KVStream
from ..kernels.layout import FORMATS
from ..kernels.policy import POLICIES
from .output import print_json, print_table, progress

_HEADS, _MEMBERS, _HEAD_DIM, _MOST_QUERIES = 2, 2, 64, 8
_POOL_SHARE, _SELECTED_SHARE = 8, 16  # of the context; several queries at once overflow the pool
_RUN = 16  # neighbouring positions that a uniform draw selects

# Relative errors against exact attention, which catch kernels that are wrong in every pool alike.
_ERROR_LIMITS = {"int8": 0.02, "fp16": 0.002, "bf16": 0.01, "fp8": 0.08, "q4": 0.25, "k8v4": 0.2}

_Call = tuple[Tensor, Tensor]  # q, and its indices


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    dtype = choose_dtype(args.dtype, device)
    formats = [Options.parse(format=name).format for name in _listed(args.kv_format, FORMATS)]
    policies = [Options.parse(evict=name).evict for name in _listed(args.kv_evict, POLICIES)]
    backend = choose_backend(Options.parse(backend=args.kv_backend or "auto").backend, device)
    workload = _Workload(args.context, args.calls, args.seed, dtype, device)
    exact, rows = workload.exact(), []
    resident = args.context // _POOL_SHARE
    with progress("parity", len(formats) * len(policies), "case") as bar:
        for format in formats:
            whole, _ = workload.play(format=format, backend=backend, resident=workload.length)
            error = float((whole.float() - exact).norm() / exact.norm())
            accurate = error < _ERROR_LIMITS[format] + 2 * torch.finfo(dtype).eps
            for evict in policies:
                out, stats = workload.play(
                    format=format, backend=backend, resident=resident, evict=evict
                )
                identical = torch.equal(out.view(torch.uint8), whole.view(torch.uint8))
                counts = {key: getattr(stats, key) for key in ("lookups", "misses", "overflows")}
                verdict = {"identical": identical, "passed": identical and accurate}
                finite = {"error": error if error < float("inf") else None}
                rows.append({"format": format, "evict": evict} | counts | finite | verdict)
                bar.update()
    result = {"backend": backend, "hardware": describe(device), "context": args.context}
    result |= {"resident": resident, "cases": rows, "passed": all(row["passed"] for row in rows)}
    (print_json if args.json else _print)(result)
    return 0 if result["passed"] else 1


def _listed(flag: str | None, every: dict[str, Any]) -> list[str]:
    return list(every) if flag is None else flag.split(",")


class _Workload:
    def __init__(
        self, context: int, calls: int, seed: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        rng = torch.Generator().manual_seed(seed)
        self.context = self.length = context
        self.calls: list[_Call] = []
        half = context // _SELECTED_SHARE // 2
        for call in range(calls):
            queries = call % _MOST_QUERIES + 1
            recent = self.length + torch.arange(queries)[:, None] - torch.arange(half)
            starts = torch.randint(context // _RUN, (queries, half // _RUN, 1), generator=rng)
            uniform = (starts * _RUN + torch.arange(_RUN)).flatten(1)
            q = torch.randn(1, _HEADS * _MEMBERS, queries, _HEAD_DIM, generator=rng)
            self.calls.append(
                (q.to(device, dtype), torch.cat([recent, uniform], 1)[None].to(device))
            )
            self.length += queries
        shape = (2, 1, _HEADS, self.length, _HEAD_DIM)
        self.k, self.v = torch.randn(shape, generator=rng).to(device, dtype)

    def play(self, **options: Any) -> tuple[Tensor, Stats]:
        stream = KVStream(_HEADS, _HEAD_DIM, selector=None, **options)
        stream.append(self.k[:, :, : self.context], self.v[:, :, : self.context])
        outputs = [
            stream(q, self.k[:, :, span], self.v[:, :, span], indices=indices)
            for q, indices, span in self._spans()
        ]
        return torch.cat(outputs, 2).contiguous(), stream.stats()

    def exact(self) -> Tensor:
        k, v = (part.float().repeat_interleave(_MEMBERS, 1) for part in (self.k, self.v))
        outputs = []
        for q, indices, _ in self._spans():
            seen = q.new_zeros(q.shape[2], self.length, dtype=torch.bool).scatter(
                1, indices[0], True
            )
            outputs.append(torch.nn.functional.scaled_dot_product_attention(q.float(), k, v, seen))
        return torch.cat(outputs, 2)

    def _spans(self) -> Iterator[tuple[Tensor, Tensor, slice]]:
        end = self.context
        for q, indices in self.calls:
            start, end = end, end + q.shape[2]
            yield q, indices, slice(start, end)


def _print(result: dict[str, Any]) -> None:
    print("Backend {backend} on {hardware}".format(**result))
    print("A pool of {resident:,} cells against one that holds all {context:,}\n".format(**result))
    print_table(
        ("format", "policy", "bits", "lookups", "misses", "overflows", "error", "result"),
        (
            (
                row["format"],
                row["evict"],
                "same" if row["identical"] else "differ",
                *(f"{row[key]:,}" for key in ("lookups", "misses", "overflows")),
                "not finite" if row["error"] is None else f"{row['error']:.2%}",
                "PASS" if row["passed"] else "FAIL",
            )
            for row in result["cases"]
        ),
        labels=3,
    )
    print("\nPASS" if result["passed"] else "\nFAIL: use --kv-backend reference on this machine")

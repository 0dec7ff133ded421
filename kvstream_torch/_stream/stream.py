"""KVStream: the public face of one attention layer's cache."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._base.options import Options, parse_number, parse_size
from .._base.tensors import working_on
from ..kernels.buffers import Query
from . import checks
from .engine import Engine, Hook
from .stats import Stats

_MAX_HEAD_DIM = 512


class KVStream(torch.nn.Module):
    """One attention layer's KV cache, paged in RAM behind a small pool on the device.

    The options are `format`, `resident`, `evict`, `half_life`, `budget`, `selector`,
    `stickiness`, `page` and `backend`; see docs/interface.md. The first call fixes the batch
    size, dtype and device until `reset`. A call that raises leaves the stream as it was.
    """

    def __init__(self, kv_heads: int, head_dim: int, **options: Any) -> None:
        super().__init__()
        self._engine: Engine | None = None
        self._adopt_shape(kv_heads, head_dim)
        self._options = Options.parse(**options)
        self._reserved = 0
        self._select_hooks: OrderedDict[int, Hook] = OrderedDict()
        self._events: Counter[str] = Counter()  # operations that a trace cannot express
        if self._options.resident < self._options.limit:
            warnings.warn(
                f"resident={self._options.resident} is below the budget of {self._options.budget}: "
                "the output is the same, but every step will re-read pages from RAM",
                stacklevel=2,
            )

    @property
    def length(self) -> int:
        """Positions so far, padding included."""
        return self._engine.length if self._engine else 0

    @torch.compiler.disable
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Appends k and v, then attends causally. All are [batch, heads, tokens, head_dim].

        `mask` is [batch, tokens], False for padding. With `selector=None`, `indices`
        [batch, tokens, n] alone says which positions each query sees; -1 is none.
        """
        return self._attend(q, (k, v), scale, mask, indices, softcap, sinks, reader=None)

    def _attend(
        self,
        q: Tensor,
        kv: tuple[Tensor, Tensor],
        scale: float | None,
        mask: Tensor | None,
        indices: Tensor | None,
        softcap: float | None,
        sinks: Tensor | None,
        reader: int | None,
    ) -> Tensor:
        """`reader` numbers the model layers that share this call's kv; only the first appends."""
        k, v = kv
        mask = self._check_input(k, v, mask)
        checks.check_q(q, k, may_be_shorter=reader is not None)
        length = self.length + (0 if reader else k.shape[2])
        checks.check_indices(indices, q, self._options.selector is None, length)
        if sinks is not None:
            checks.check_sinks(sinks, q)
            sinks = sinks.contiguous()
        query = Query(
            q=q,
            scale=self._head_dim**-0.5
            if scale is None
            else parse_number("scale", scale, -1e9, 1e9),
            softcap=0.0 if softcap is None else parse_number("softcap", softcap, 1e-3, 1e9),
            sinks=sinks,
        )
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], q.shape[3])
        if k.shape[2]:
            hooks = self._select_hooks.values()
            self._run(k, Engine.step, query, kv, mask, indices, hooks, reader or 0, out)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            out = _NoBackward.apply(out, q, k, v)
        return out.transpose(1, 2)

    @torch.compiler.disable
    def append(self, k: Tensor, v: Tensor, mask: Tensor | None = None) -> None:
        """Stores k and v without attending."""
        mask = self._check_input(k, v, mask)
        if k.shape[2]:
            self._run(k, Engine.append, k, v, mask)

    def reserve(self, tokens: int) -> None:
        """Grows every buffer to hold this many positions; an empty stream does so on first use."""
        tokens = parse_size("tokens", tokens, least=0)
        if self._engine:
            with working_on(self._engine.store.device):
                self._engine.reserve(tokens)
        self._reserved = max(self._reserved, tokens)

    def truncate(self, length: int) -> None:
        """Keeps the first `length` positions. Going back 16 or fewer restores every bit."""
        length = parse_size("length", length, least=0, most=self.length)
        if self._engine and length < self.length:
            with working_on(self._engine.store.device):
                self._engine.truncate(length)
            self._events["rollback"] += 1

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Makes sequence i a copy of sequence `rows[i]`, as beam search does. Pages are shared."""
        if not self._engine:
            return
        batch = len(self._engine.store.groups)
        listed = rows.tolist() if isinstance(rows, Tensor) else rows
        if not isinstance(listed, Sequence) or not listed:
            raise ValueError("rows must list at least one sequence number")
        order = [parse_size("each of rows", row, least=0, most=batch - 1) for row in listed]
        if order != list(range(batch)):
            with working_on(self._engine.store.device):
                self._engine.reorder(order)
            self._events["reorder"] += 1

    def reset(self) -> None:
        """Frees everything and zeroes the counters. Options and hooks stay."""
        if self._engine:
            self._events["reset"] += 1
        self._engine, self._reserved = None, 0

    def stats(self) -> Stats:
        """Counters and memory. This waits for the device."""
        if not self._engine:
            return Stats()
        with working_on(self._engine.store.device):
            return self._engine.stats()

    def register_select_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(selected)` before each resolve call that names a page.

        `selected` has `pages` and `weights` [batch, kv_heads, most] and `counts` [batch, kv_heads].
        """
        if not callable(hook):
            raise ValueError(f"hook must be callable, not {type(hook).__name__}")
        handle = RemovableHandle(self._select_hooks)
        self._select_hooks[handle.id] = hook
        return handle

    def extra_repr(self) -> str:
        shape = {"kv_heads": self._kv_heads, "head_dim": self._head_dim}
        return ", ".join(f"{k}={v!r}" for k, v in (shape | asdict(self._options)).items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVStream":
        """Shares the sealed pages. Select hooks stay with the original."""
        copy = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode():
            vars(copy).update(deepcopy({**vars(self), "_select_hooks": OrderedDict()}, memo))
        return copy

    def _adopt_shape(self, kv_heads: int, head_dim: int) -> None:
        """A model's config cannot say how many heads a tensor-parallel rank gets."""
        if not self._engine:
            self._kv_heads = parse_size("kv_heads", kv_heads)
            self._head_dim = parse_size("head_dim", head_dim, most=_MAX_HEAD_DIM)

    def _check_input(self, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor | None:
        held = self._engine.store.window if self._engine else None
        checks.check_kv(k, v, self._kv_heads, self._head_dim, held)
        return checks.checked_mask(mask, k)

    def _run(self, k: Tensor, method: Callable[..., None], *args: Any) -> None:
        """A first call makes the engine, and keeps it only if the call succeeds."""
        with working_on(k.device):
            if self._engine:
                return method(self._engine, *args)
            shape = (len(k), self._kv_heads, self._head_dim)
            engine = Engine(self._options, shape, k.dtype, k.device)
            engine.reserve(self._reserved)
            method(engine, *args)
            self._engine = engine


class _NoBackward(torch.autograd.Function):
    """Without this, a backward pass would skip attention and say nothing."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError("kvstream is for inference and has no gradients; train without it")

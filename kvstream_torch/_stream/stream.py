"""KVStream: the public view of one layer of a cache."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self, SupportsIndex, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._base.files import StrPath
from .._base.options import Options, parse_number, parse_size
from .._base.tensors import plain, working_on
from .._saving.stream_file import SavedStream, read_stream, write_stream
from ..kernels.buffers import Query
from . import checks
from .commit import attempt, commit
from .hooks import Hook
from .latent import Expansion, call_sizes
from .layer import Attention, Layer, LayerShape
from .lockstep import Lockstep
from .operators import Ticket
from .positions import Positions
from .snapshot import Snapshot, exported_rows, imported_rows
from .stats import Stats

MAX_HEAD_DIM = 512  # and the widest latent, whose keys have some channels more


class KVStream(torch.nn.Module):
    """One attention layer's KV cache, paged in RAM behind a small pool on the device.

    docs/interface.md lists the options. The first call fixes the batch size, dtype and device
    until `reset`. A call that raises leaves the stream as it was; after Ctrl-C it is either as it
    was or as the whole call would leave it.

    The members with one underscore are for the rest of this package.
    """

    # None until the first call. The streams of a StreamingCache have the same, until one of them
    # is changed alone.
    _rows: Lockstep | None = None
    _index = 0  # among its layers
    _reserved: int  # positions that the first call will reserve
    _prompt_length: int | None = None  # where the prompt that is being read ends
    _rank = 0, 1  # under tensor parallelism: this process's number, and all ranks' KV heads
    _ticket: Ticket

    def __init__(self, kv_heads: int, head_dim: int, **options: Any) -> None:
        super().__init__()
        self._adopt(None)
        self._adopt_shape(kv_heads, head_dim)
        self._options = Options.parse(**options)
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
        """Positions so far, padding included. Under torch.compile it is an int64 scalar on the
        device, since an int would be a constant of the graph."""
        if torch.compiler.is_dynamo_compiling():
            return cast(int, self._length_tensor())
        return self._rows.length(self._index) if self._rows else 0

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

        `mask` is [batch, tokens], False for padding. With `selector=None`, `indices` alone says
        which positions each query sees, and -1 is none. It is [batch, tokens, n], or
        [batch, kv_heads, tokens, n] to give each KV head its own.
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
        expansion: Expansion | None = None,
        causal: int = 1,
    ) -> Tensor:
        """In a StreamingCache's pass, `reader` numbers the model layers that share this call's kv;
        only the first appends. `causal` is a Feed's, or 0 for all the tokens."""
        k, v = kv
        attend: Callable[..., Tensor] = self._attend_now
        if torch.compiler.is_dynamo_compiling() and q.dim() == 4 and not _wants_gradients(q, k, v):
            attend = self._ticket.attend
        rest = scale, mask, indices, softcap, sinks, reader, causal, *(expansion or (None, None))
        return attend(q, k, v, *rest).transpose(1, 2)

    @torch.compiler.disable(reason="kvstream has no gradients; compile under torch.no_grad()")
    def _attend_now(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        mask: Tensor | None,
        indices: Tensor | None,
        softcap: float | None,
        sinks: Tensor | None,
        reader: int | None,
        causal: int,
        to_keys: Tensor | None,
        to_values: Tensor | None,
    ) -> Tensor:
        """[batch, tokens, heads, head_dim]. The last two are an Expansion's."""
        mask, expansion = self._check_input(k, v, mask), Expansion.of(to_keys, to_values)
        size, out_size = call_sizes(self._head_dim, self._latent, expansion)
        checks.check_q(q, k, size, may_be_shorter=reader is not None)
        if indices is not None or self._options.selector is None:
            length = self.length + (0 if reader else k.shape[2])
            indices = checks.checked_indices(indices, q, k, self._options.selector is None, length)
        query = Query(
            q=plain(q),
            scale=size**-0.5 if scale is None else parse_number("scale", scale, -1e9, 1e9),
            softcap=0.0 if softcap is None else parse_number("softcap", softcap, 1e-3, 1e9),
            sinks=None if sinks is None else checks.checked_sinks(sinks, q),
        )
        batch, heads, tokens, _ = q.shape
        out = q.new_empty(batch, tokens, heads, out_size)
        if tokens:
            kv, hooks = (plain(k), plain(k if self._latent else v)), self._select_hooks.values()
            call = Attention(query, kv, out, reader or 0, hooks, expansion=expansion)
            if reader is None:
                self._part()
            rest = mask, indices, self._prompt_length, causal or k.shape[2]
            self._run(k, Lockstep.attend, call, *rest)
        return _NoBackward.apply(out, q, k, v) if _wants_gradients(q, k, v) else out

    @torch.compiler.disable
    def append(self, k: Tensor, v: Tensor, mask: Tensor | None = None) -> None:
        """Stores k and v without attending."""
        mask = self._check_input(k, v, mask)
        if k.shape[2]:
            self._part()
            self._run(k, Lockstep.append, plain(k), plain(k if self._latent else v), mask)

    @torch.compiler.disable
    def reserve(self, tokens: int, *, recapture: bool = False) -> None:
        """Grows every buffer to hold this many positions; an empty stream does so on first use.

        Once a CUDA graph has captured a step, buffers may not move. `recapture=True` lets them,
        and is the caller's promise never to replay that graph again.
        """
        tokens = parse_size("tokens", tokens, least=0)
        if not self._rows:
            self._reserved = max(self._reserved, tokens)
            return
        with working_on(self._rows.device):
            self._rows.reserve(tokens, recapture)

    @torch.compiler.disable
    def truncate(self, length: int) -> None:
        """Keeps the first `length` positions. Going back 16 or fewer restores every bit."""
        length = parse_size("length", length, least=0, most=self.length)
        if self._rows and length < self.length:
            self._change(Lockstep.truncation, length)

    @torch.compiler.disable
    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Makes sequence i a copy of sequence `rows[i]`, as beam search does. Pages are shared."""
        if self._rows:
            self._change(Lockstep.reordering, checks.checked_order(rows, self._batch))

    @torch.compiler.disable
    def reset(self) -> None:
        """Frees everything and zeroes the counters. Options and hooks stay."""
        if self._rows:
            self._events["reset"] += 1
        self._adopt(None)

    @torch.compiler.disable
    def save(self, path: StrPath) -> None:
        """Writes a safetensors file, atomically and without copying the store."""
        shape, rows = (self._kv_heads, self._head_dim), exported_rows(self._snapshots())
        write_stream(path, SavedStream(*shape, self._options, rows, self._real()))

    @classmethod
    def load(
        cls, path: StrPath, *, device: torch.device | str | None = None, **options: Any
    ) -> Self:
        """Resumes a saved stream on `device`, by default torch's default device.

        Options default to the saved ones, of which `format` and `page` cannot change.
        """
        place, saved = torch.empty(0, device=device).device, read_stream(path, options)
        size = saved.rows[0].layout.value_dim if saved.rows else saved.head_dim
        stream = cls(saved.kv_heads, size, **asdict(saved.options))
        stream._hold(imported_rows(saved.rows, saved.options, place), saved.real)
        return stream

    @torch.compiler.disable
    def stats(self) -> Stats:
        """Counters and memory. This waits for the device."""
        if not self._rows:
            return Stats()
        with working_on(self._rows.device):
            self._rows.synchronize()
            self._layer.store.arena.trim()
            stats = self._layer.stats()
        shared = self._rows.own_bytes() if self._index == min(self._rows.cache.layers) else 0
        return replace(stats, device_bytes=stats.device_bytes + shared)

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

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._rows:
            raise TypeError(
                "a filled stream holds addresses and cannot be pickled; use stream.save or "
                "cache.save"
            )
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_ticket": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt(None, self._reserved)

    @torch.compiler.disable
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Shares the sealed pages, and copies the pool. Select hooks stay with the original."""
        copy = memo[id(self)] = object.__new__(type(self))
        own: dict[str, Any] = {"_rows": None, "_select_hooks": OrderedDict()}
        copy.__setstate__(deepcopy(self.__getstate__() | own, memo))
        if self._rows:
            copy._hold(self._snapshots(), self._real())
            with working_on(self._rows.device):
                copy._layer.copy_pool(self._layer)
        return copy

    @property
    def _layer(self) -> Layer:
        assert self._rows
        return self._rows.cache.layers[self._index]

    @property
    def _positions(self) -> Positions:
        assert self._rows
        return self._rows.positions

    @property
    def _batch(self) -> int:
        """0 until the first call."""
        return self._rows.cache.rows if self._rows else 0

    @property
    def _dtype(self) -> torch.dtype | None:
        return self._layer.shape.dtype if self._rows else None

    @property
    def _prefill_cells(self) -> float | None:
        """The mean number of cells that a query attended to, in prefill that was not stepwise."""
        cells, queries = self._layer.prefill_tally.tolist() if self._rows else (0, 0)
        return cells / queries if queries else None

    @property
    def _evicted(self) -> bool:
        """Whether a pool has been too small for the pages that it read."""
        return self._rows is not None and self._layer.pool.has_evicted()

    def _length_tensor(self) -> Tensor:
        """`length` as an int64 scalar on the device, which neither waits nor breaks a graph."""
        return self._ticket.length() if torch.compiler.is_compiling() else self._length_now()

    def _length_now(self) -> Tensor:
        rows = self._rows
        return rows.length_on_device(self._index) if rows else torch.tensor(0, device="cpu")

    @torch.compiler.disable
    def _real(self) -> Tensor:
        """bool [batch, length], False for padding."""
        if not self._rows:
            return torch.zeros(0, 0, dtype=torch.bool)
        return self._positions.real(self.length)

    @torch.compiler.disable
    def _read(self) -> tuple[Tensor, Tensor]:
        """The keys and values [batch, kv_heads, length, head_dim], as attention would read them.
        Padding is zero."""
        store, length = self._layer.store, self.length
        kv = store.window.new_zeros(self._batch, self._kv_heads, 2, length, self._head_dim)
        with working_on(kv.device):
            for row, cells in enumerate(self._positions.cells_at(length)):
                own = kv[row] if cells == length else torch.empty_like(kv[row, :, :, :cells])
                store.read(row, cells, 0, own)
                if cells < length:
                    kv[row][:, :, self._real()[row]] = own
        return kv[:, :, 0], kv[:, :, 1, :, : self._latent or None]

    @torch.compiler.disable
    def _snapshots(self) -> list[Snapshot]:
        """One for each row, without its padding."""
        if not self._rows:
            return []
        with working_on(self._rows.device):
            self._rows.catch_up()
            return [self._layer.snapshot(*row) for row in enumerate(self._rows.cells())]

    @torch.compiler.disable
    def _hold(self, snapshots: Sequence[Snapshot], real: Tensor | None = None) -> None:
        """Drops what the rows hold, and gives each a sequence, whose pages it shares. `real` is
        bool [batch, length], False for padding, which by default comes first."""
        if not snapshots:
            return self.reset()
        first = snapshots[0]
        self._adopt_shape(len(first.window), first.layout.head_dim, first.layout.latent)
        with working_on(first.device):
            rows = self._new_rows(snapshots, first.window.dtype, first.device, real)
        if self._rows:
            self._events["reset"] += 1
        self._adopt(rows)

    def _check(self) -> None:
        """Raises AssertionError if the parts of the cache disagree."""
        if self._rows:
            with working_on(self._rows.device):
                self._rows.check()

    def _adopt_shape(self, kv_heads: int, head_dim: int, latent: int = 0) -> None:
        """A model's config cannot say how many heads a tensor-parallel rank gets. With `latent`,
        every v must be k[..., :latent], and only k is stored."""
        if not self._rows:
            self._kv_heads = parse_size("kv_heads", kv_heads)
            self._latent = parse_size("the latent's size", latent, least=0, most=MAX_HEAD_DIM)
            self._head_dim = parse_size("head_dim", head_dim, most=MAX_HEAD_DIM + latent)

    def _adopt(self, rows: Lockstep | None, reserved: int = 0) -> None:
        """Takes a new ticket too, so that torch.compile replays no CUDA graph of the old rows."""
        ticket = Ticket(self, rows.device if rows else torch.device("cpu"))
        settle = partial(vars(self).update, _reserved=reserved, _ticket=ticket)
        commit([partial(self._move, self._rows, self._index, rows, 0), settle])

    def _move(self, old: Lockstep | None, old_index: int, new: Lockstep | None, index: int) -> None:
        if old:
            old.cache.layers.pop(old_index, None)
            old.views.pop(old_index, None)
        if new:
            new.views[index] = self
        vars(self).update(_rows=new, _index=index)

    def _renew_ticket(self) -> None:
        self._ticket = Ticket(self, self._layer.shape.device)

    def _part(self) -> None:
        """Leaves the other layers of its cache, before it is changed without them."""
        if self._rows and len(self._rows.cache.layers) > 1:
            unite({0: self})

    def _change(self, prepare: Callable[[Lockstep, Any], Any], argument: object) -> None:
        self._part()
        assert self._rows
        with working_on(self._rows.device):
            attempt(partial(prepare, self._rows, argument))

    def _check_input(self, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor | None:
        held = self._layer.store.window if self._rows else None
        checks.check_kv(k, v, self._kv_heads, self._head_dim, self._latent, held)
        return checks.checked_mask(mask, k)

    def _run(self, k: Tensor, method: Callable[..., None], *args: Any) -> None:
        """A first call makes the rows, and keeps them only if the call succeeds."""
        with working_on(k.device):
            if self._rows:
                return method(self._rows, self._index, *args)
            rows = self._new_rows([None] * len(k), k.dtype, k.device)
            method(rows, 0, *args)
            self._adopt(rows)

    def _new_rows(
        self,
        snapshots: Sequence[Snapshot | None],
        dtype: torch.dtype,
        device: torch.device,
        real: Tensor | None = None,
    ) -> Lockstep:
        (rank, all_heads), heads = self._rank, self._kv_heads
        first_head = 0 if self._latent else rank * heads % all_heads
        sizes = heads, self._head_dim, dtype, device, self._latent, first_head
        rows = Lockstep.of(LayerShape(self._options, *sizes), snapshots, real)
        if self._reserved:
            rows.reserve(self._reserved)
        return rows


def unite(streams: Mapping[int, KVStream]) -> None:
    """Makes streams whose rows agree the layers of one cache, under these numbers."""
    owners = [stream._rows for stream in streams.values() if stream._rows]
    with working_on(owners[0].device):
        rows, changes = Lockstep.like(owners), []
        for index, stream in streams.items():
            changes.append(partial(rows.cache.adopt, index, stream._layer))
            changes.append(partial(stream._move, stream._rows, stream._index, rows, index))
        commit(changes)
        rows.provide_scratch()


def _wants_gradients(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


class _NoBackward(torch.autograd.Function):
    """Without this, a backward pass would skip attention and say nothing."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError("kvstream is for inference and has no gradients; train without it")

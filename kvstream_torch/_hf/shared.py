"""One forward pass for many sequences: their tokens side by side in a batch of one, each with its
own position, over a PackedCache.

That is right for a model in which tokens meet only in streamed attention, and which takes their
places only from `position_ids`. A trial pass finds out, and learns the layers' true shapes.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from .._base.tensors import on_device, plain
from .._stream.latent import Expansion, call_sizes
from .._stream.packed import LayerShape, PackedCache
from .._stream.pass_plan import PassPlan
from . import graphs
from .contents import Contents
from .handle import Handle
from .layers import StreamedLayer, joined_latent
from .masks import Offset
from .passes import Pass, Passes


class _NoLength:
    """The cache's length, to a model. The sequences have no common one, so any use of it raises."""

    def __bool__(self, *other: object) -> NoReturn:
        raise TypeError("it asks its cache for one length")

    __eq__ = __add__ = __radd__ = __index__ = __gt__ = __bool__


class SharedLayer(DynamicLayer):
    """Until it has a `packed` cache it only notes its shape, and attends to nothing."""

    def __init__(self, index: int, passes: Passes, own: StreamedLayer) -> None:
        super().__init__()
        self.index, self.passes, self.options = index, passes, own.options
        self.latent = own.latent
        self.shape: LayerShape | None = None
        self.packed: tuple[PackedCache, PassPlan] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert self.passes.current is not None
        self.passes.current.unread += 1
        kv = key_states, value_states
        handle = Handle(self, joined_latent(self, *kv) if self.latent else kv)
        return handle, handle

    def attend(
        self,
        q: Tensor,
        kv: tuple[Tensor, Tensor],
        scale: float | None,
        padding: None,
        indices: None,
        softcap: float | None,
        sinks: Tensor | None,
        reader: int,
        expansion: Expansion | None,
    ) -> Tensor:
        """All tensors are [1, heads, tokens, size]."""
        q, k, v = (plain(part)[0].transpose(0, 1) for part in (q, *kv))
        if self.packed:
            cache, plan = self.packed
            softmax: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks}
            out = cache.attend(
                plan, self.index, q, k, v, reader=reader, expansion=expansion, **softmax
            )
        elif len(q) == len(k) and (self.latent or k.shape == v.shape):
            _, heads, size = k.shape
            self.shape = LayerShape(self.options, heads, size, k.dtype, k.device, self.latent)
            out = q.new_zeros(*q.shape[:2], call_sizes(size, self.latent, expansion)[1])
        else:
            raise ValueError("its queries, keys and values differ in shape")
        return out.transpose(0, 1)[None]

    def get_seq_length(self) -> Any:
        return _NoLength()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, Offset.STREAMED


class RowTokens(NamedTuple):
    """One row's part in a pass."""

    row: int
    tokens: Sequence[int]
    logits: int  # of how many of the last tokens


class SharedModel:
    """A model, called in that way. `fault` says why it cannot be, and is otherwise None."""

    def __init__(self, model: Any, contents: Contents) -> None:
        """`contents` is that of any StreamingCache of the model."""
        self.model, self.traits = model, contents.traits
        self._passes = Passes(self.traits.model_type)
        self._layers = [
            SharedLayer(index, self._passes, layer)
            for index, layer in enumerate(contents.layers)
            if type(layer) is StreamedLayer
        ]
        self._cache = Cache(layers=list(self._layers))
        self.fault = self._find_fault(contents)
        self.shapes = {layer.index: layer.shape for layer in self._layers if layer.shape}

    def _find_fault(self, contents: Contents) -> str | None:
        if not self._layers or len(self._layers) < len(contents.layers):
            return "it has sliding, recurrent or indexed layers"
        if self.traits.rotary_changes:
            return "its rotation depends on the length"
        if "position_ids" not in self.traits.arguments or not self.traits.cache_holds_all_state:
            return "it counts positions itself"
        try:
            inputs = torch.tensor([[1, 1, 1], [0, 1, 0]], device=self.model.device)
            with torch.inference_mode():
                logits = self.logits(inputs, inputs[1, :2], None)
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            return f"a trial pass failed: {error}"
        whole = len(logits) == 2 and all(layer.shape for layer in self._layers)
        return None if whole else "a trial pass did not use every layer"

    def logits(
        self, inputs: Tensor, wanted: Tensor | None, packed: tuple[PackedCache, PassPlan] | None
    ) -> Tensor:
        """`inputs` is [2, tokens]: ids and positions. Returns [tokens, vocabulary], or only the
        rows that `wanted` lists."""
        given = {self.traits.cache_keyword: self._cache, "use_cache": True, "return_dict": True}
        if wanted is not None and "logits_to_keep" in self.traits.arguments:
            given["logits_to_keep"], wanted = wanted, None
        try:
            self._passes.current = current = Pass(on_device=True)
            for layer in self._layers:
                layer.packed = packed
            logits = self.model(input_ids=inputs[:1], position_ids=inputs[1:], **given).logits[0]
        finally:
            self._passes.current = None
            for layer in self._layers:
                layer.packed = None
        if current.unread:
            raise ValueError("it caches keys that its attention does not read")
        return logits if wanted is None else logits[wanted.to(logits.device)]


class SharedPasses:
    """Runs passes over a PackedCache. Given `longest`, the most tokens in a sequence, it captures
    passes of one token a row where it can: one graph for each power of two of rows."""

    def __init__(self, shared: SharedModel, rows: int, longest: int | None) -> None:
        self._shared, self._device = shared, shared.model.device
        self._captures = bool(longest) and graphs.captures_on(self._device)
        if self._captures and (reason := graphs.why_not_captured(shared.model)):
            self._give_up(reason)
        self.cache = PackedCache(shared.shapes, rows, longest if self._captures else None)
        self._graphs: dict[int, tuple[Callable[[], None], Tensor]] = {}
        self._pool = graphs.memory_pool() if self._captures else None
        self._kernels = self._kernels_in_use()
        with torch.inference_mode():
            self._inputs = torch.zeros(2, rows, dtype=torch.int64, device=self._device)

    @torch.inference_mode()
    def capture_all(self) -> None:
        for rows in range(self.cache.rows, 0, -1):  # the largest first, whose memory the rest share
            self._graph_for(rows)

    @torch.inference_mode()
    def run(self, spans: Sequence[RowTokens]) -> list[Tensor]:
        """Each span's logits, valid until the next pass. If it raises, no row has changed."""
        cache, feeds = self.cache, [(span.row, len(span.tokens)) for span in spans]
        ids = [token for span in spans for token in span.tokens]
        positions = [cache.length(row) + at for row, tokens in feeds for at in range(tokens)]
        decodes = all(len(span.tokens) == span.logits == 1 for span in spans)
        size = self._graph_for(len(spans)) if decodes else None
        with cache.passing(feeds, size) as plan:
            inputs = on_device([ids, positions], self._device, torch.int64)
            if size and self._graph_for(size):  # new pages may have proved impossible to pin
                replay, logits = self._graphs[size]
                self._inputs[:, : len(ids)] = inputs
                replay()
            else:
                inputs = torch.nn.functional.pad(inputs, (0, plan.tokens - len(ids)))
                wanted = None if decodes else self._wanted(spans)
                logits = self._shared.logits(inputs, wanted, (cache, plan))
        ends = accumulate(span.logits for span in spans)
        return [logits[end - span.logits : end] for span, end in zip(spans, ends, strict=True)]

    def _wanted(self, spans: Sequence[RowTokens]) -> Tensor:
        ends = accumulate(len(span.tokens) for span in spans)
        places = [
            at for s, end in zip(spans, ends, strict=True) for at in range(end - s.logits, end)
        ]
        return on_device(places or [0], self._device, torch.int64)

    def _graph_for(self, rows: int) -> int | None:
        """The size of the graph that serves this many rows, which it captures if need be."""
        if self._captures and self._kernels != self._kernels_in_use():
            self._give_up("RAM could not be pinned")
        size = min(1 << (rows - 1).bit_length(), self.cache.rows)
        if self._captures and size not in self._graphs:
            self._capture(size)
        return size if self._captures else None

    def _capture(self, size: int) -> None:
        """Both runs are passes of idle rows."""
        with self.cache.passing([], size) as plan, graphs.batched_experts(self._shared.model):

            def step() -> Tensor:
                return self._shared.logits(self._inputs[:, :size], None, (self.cache, plan))

            with graphs.Rehearsal() as rehearsal:
                step()
            if rehearsal.fault:
                return self._give_up(rehearsal.fault)
            try:
                self._graphs[size] = graphs.capture(step, self._device, self._pool)
            except RuntimeError as error:
                self._give_up(f"capturing failed: {error}")

    def _kernels_in_use(self) -> list[int]:
        return [id(layer.store.kernels) for layer in self.cache.layers.values()]

    def _give_up(self, reason: str) -> None:
        self._captures, self._graphs = False, {}
        graphs.warn_eager(reason)

"""transformers' Cache protocol over streamed and stock layers, which change all together."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from .._base.options import parse_size
from .._stream.journal import Journal
from .._stream.stream import KVStream, together
from .changes import Step, detached, put_back
from .history import History
from .identity import Origin
from .layers import StreamedLayer, selected_rows
from .passes import Passes
from .rotary import switches
from .support import is_recurrent, offset_holder, text_config


class LayeredCache(Cache):
    """Keeps the layers and the history at one length, whatever fails or is interrupted."""

    max_cache_len = -1  # PEFT's word for a cache that grows

    def __init__(self, model: Any, layers: list[Any], passes: Passes) -> None:
        super().__init__(layers=layers)
        self._passes, self._origin, self._history = passes, Origin(model), History(model.device)
        self._sort_layers()
        self._damaged = False
        self._switches = switches(model)
        self._sees = text_config(model) is not model.config
        self._has_offsets = offset_holder(model) is not None
        # RecurrentGemma sets up its recurrent state on the model itself.
        self._holds_all_state = not hasattr(model.base_model, "_setup_cache")

    def _sort_layers(self) -> None:
        """Takes stock of the layers, which must be empty."""
        layers = self.layers
        self._attending = [layer for layer in layers if isinstance(layer, CacheLayerMixin)]
        self._streamed = [layer for layer in layers if isinstance(layer, StreamedLayer)]
        self._stateful = [layer for layer in layers if type(layer) is not StreamedLayer]
        self._blank = [detached(vars(layer)) for layer in layers]
        for state in self._blank:
            state.pop("stream", None)
        self._passes.shares_mask = any(
            not layer.is_sliding for layer in self._attending if layer not in self._streamed
        )

    @property
    def streams(self) -> dict[int, KVStream]:
        """The streamed layers, by their index in the model."""
        self._take_back()
        layers = enumerate(self.layers)
        return {i: layer.stream for i, layer in layers if isinstance(layer, StreamedLayer)}

    def reserve(self, tokens: int, *, recapture: bool = False) -> None:
        """Makes room for this many positions in all, so that decoding up to there moves nothing.

        A decode step can then be compiled as one graph. `reset` gives the room back. After
        a CUDA graph was captured, growing needs `recapture=True`, as in KVStream.
        """
        tokens = max(parse_size("tokens", tokens, least=0), self._passes.reserved)
        streams, history = self.streams.values(), self._history

        def grow(journal: Journal) -> None:
            for stream in streams:
                if not stream._batch:
                    journal.keep_attributes(stream)
                stream.reserve(tokens, recapture=recapture)
            history.fit(len(history.ids), tokens, history.ids.device)

        together(streams, grow)
        self._set_reserved(tokens)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._passes.current is None:
            self._take_back()
            if not self._length:
                self._origin.mark()
        return self.layers[layer_idx].update(key_states, value_states, *args, **kwargs)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for layer in self.layers:
            yield layer.keys, layer.values, getattr(layer, "_sliding_window_tensor", None)

    def __getstate__(self) -> dict[str, Any]:
        self._take_back()  # a copy of a lent tensor would not remember its edits
        return self.__dict__

    @property
    def is_compileable(self) -> bool:
        """Whether `generate` may compile and capture a decode step."""
        passes = self._passes
        recording = any(getattr(layer, "record_past", False) for layer in self._stateful)
        return passes.compileable and not passes.prompting and not recording

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        layer = self.layers[layer_idx]
        if self._passes.compileable and not self._passes.current and layer in self._streamed:
            return layer.stream._length_tensor()  # `generate` is making a graph's mask
        return self.get_seq_length(layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last `-tokens_to_remove` tokens."""
        if (count := int(tokens_to_remove)) > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {count}")
        length = self._check_whole()
        count = max(count, -length) if self._attending else count
        if count or self._stateful:
            cut = partial(self._history.crop, max(length + count, 0), length)
            self._change(lambda layer: layer.crop(count), cut)

    def reset(self) -> None:
        self._finish(self._emptying(keep_reserve=False))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._reorder(lambda batch: torch.as_tensor(beam_idx))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._reorder(lambda batch: torch.arange(batch).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._reorder(partial(selected_rows, indices=indices))

    # What the adapter's other parts use.

    @property
    def _length(self) -> int:
        """On the host. transformers 5.17 does not count a recurrent layer's tokens."""
        if self._streamed:
            return self._streamed[0].stream.length
        if self._attending:
            return int(self._attending[0].get_seq_length())
        first = self.layers[0]
        return int(getattr(first, "cumulative_length_linear", first.has_previous_state[0]))

    def _check_whole(self) -> int:
        """The length, once every layer is known to have it."""
        self._take_back()
        length = self._length
        if self._damaged:
            cause = "a change to this cache was interrupted twice, or could not be undone"
        elif self._streamed and any(layer.get_seq_length() != length for layer in self._attending):
            cause = (
                "this cache's layers hold unequal lengths, because a compiled forward pass was "
                "interrupted or only some were filled by hand"
            )
        else:
            return length
        raise RuntimeError(f"{cause}; call cache.reset(), or load it again")

    def _restart(self) -> None:
        self._finish(self._emptying(keep_reserve=True))

    def _emptying(self, keep_reserve: bool) -> list[Step]:
        # On transformers 5.17 a stock layer's own reset zeroes its tokens, and keeps them.
        steps: list[Step] = []
        del self.layers[len(self._blank) :]  # those that the model has added, and will add again
        reserved = self._passes.reserved if keep_reserve else 0
        for layer, blank in zip(self.layers, self._blank, strict=True):
            state = detached(blank)
            if isinstance(layer, StreamedLayer):
                state["stream"] = stream = layer.stream
                steps += [stream.reset, partial(stream.reserve, reserved)]
            steps.append(put_back(layer, state))
        history = History(self._history.ids.device)
        history.fit(1, reserved, history.ids.device)
        return [
            *steps,
            partial(setattr, self, "_history", history),
            partial(self._set_reserved, reserved),
        ]

    def _finish(self, steps: list[Step]) -> None:
        """Takes all the steps, even if it is interrupted once."""
        steps = [*steps, partial(setattr, self, "_damaged", False)]
        try:
            self._damaged = True
            for step in steps:
                step()
        except BaseException:
            for step in steps:
                step()
            raise

    def _change(self, each: Callable[[Any], None], history: Callable[[Journal], None]) -> None:
        """Changes each layer and the history, or undoes it all."""

        def change(journal: Journal) -> None:
            for layer in self._stateful:
                journal.on_failure(put_back(layer, detached(vars(layer))))
            for layer in self.layers:
                each(layer)
            history(journal)

        together((layer.stream for layer in self._streamed), change)

    def _reorder(self, choose: Callable[[int], Tensor]) -> None:
        if self._check_whole():
            rows = choose(batch := _batch(self.layers))
            history = partial(self._history.reorder, rows, batch)
            self._change(lambda layer: layer.reorder_cache(rows), history)

    def _set_reserved(self, tokens: int) -> None:
        """Sliding layers and an indexer's keys change shape, and a rotary switch is the host's."""
        fixed = [layer for layer in self._streamed if not hasattr(layer, "compressed_states")]
        self._passes.reserved = tokens
        self._passes.compileable = bool(
            tokens and fixed and fixed == self._attending and not self._switches
        )

    def _take_back(self) -> None:
        if self._passes.lent:
            self._end_loans()

    @torch.compiler.disable
    def _end_loans(self) -> None:
        if any(layer.edited for layer in self._streamed):
            self._history.forget_ids()
        for layer in self._streamed:
            layer.take_back()
        self._passes.lent = False


def _batch(layers: list[Any]) -> int:
    for layer in layers:
        if isinstance(layer, StreamedLayer):
            return layer.stream._batch
    held = (layer.conv_states[0] if is_recurrent(layer) else layer.keys for layer in layers)
    return next(len(tensor) for tensor in held if tensor is not None)

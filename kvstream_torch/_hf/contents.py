"""What a StreamingCache holds, and every change to it. This is the package's own way in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from .._base.options import Options
from .._stream.journal import Journal
from .._stream.snapshot import Snapshot
from .._stream.stream import KVStream, together
from .changes import detached, put_back
from .history import History
from .identity import ModelState, Origin
from .layers import StreamedLayer
from .passes import Passes
from .states import State, is_stateless, present_state, set_state, state_names
from .support import is_recurrent, layer_devices
from .traits import Traits

Forward = Callable[..., Any]  # a call of the model, by keywords
Driver = Callable[[Forward, dict[str, Any]], Any]


class Contents:
    """Keeps the layers and the history at one length, whatever fails or is interrupted."""

    def __init__(
        self, model: Any, traits: Traits, options: Options, layers: list[Any], passes: Passes
    ) -> None:
        self.traits, self.options, self.layers, self.passes = traits, options, layers, passes
        self.origin, self.history = Origin(model), History(model.device)
        self.journal = Journal()  # of forward passes; notes that outlast one could not be undone
        self.driver: Driver | None = None  # makes `generate`'s calls of the model, under `enable`
        self.prompt_length = 0  # of the prompt that is being read, or 0
        self.rotated_as = 0  # the length whose rotation its chunks get, if that is not the usual
        self.sort_layers()

    def __getstate__(self) -> dict[str, Any]:
        self.take_back()  # a copy of a lent tensor would not remember its edits
        return vars(self) | {"driver": None}

    def sort_layers(self) -> None:
        """Takes stock of the layers, which must be empty."""
        layers = self.layers
        self.attending = [layer for layer in layers if isinstance(layer, CacheLayerMixin)]
        self.streamed = [layer for layer in layers if isinstance(layer, StreamedLayer)]
        self.stateful = [layer for layer in layers if type(layer) is not StreamedLayer]
        self._blank = [detached(vars(layer)) for layer in layers]
        for state in self._blank:
            state.pop("stream", None)
        self.passes.shares_mask = any(
            not layer.is_sliding for layer in self.attending if layer not in self.streamed
        )

    @property
    def streams(self) -> dict[int, KVStream]:
        self.take_back()
        layers = enumerate(self.layers)
        return {i: layer.stream for i, layer in layers if isinstance(layer, StreamedLayer)}

    @property
    def length(self) -> int:
        """On the host. transformers 5.17 does not count a recurrent layer's tokens."""
        if self.streamed:
            return self.streamed[0].length
        if self.attending:
            return int(self.attending[0].get_seq_length())
        first = self.layers[0]
        return int(getattr(first, "cumulative_length_linear", first.has_previous_state[0]))

    @property
    def batch(self) -> int:
        if self.streamed:
            return self.streamed[0].batch
        held = (each.conv_states[0] if is_recurrent(each) else each.keys for each in self.layers)
        return next((len(tensor) for tensor in held if tensor is not None), 0)

    @property
    def needs_checkpoints(self) -> bool:
        """Whether some layer cannot go back to an earlier length, as a sliding one cannot."""
        return not all(map(is_stateless, self.layers))

    @property
    def can_resume(self) -> bool:
        """Whether snapshots and a checkpoint are enough to go on from, in chunks."""
        traits = self.traits
        try:
            for layer in self.layers:
                state_names(layer)
        except ValueError:  # a kind of layer whose state we do not know
            return False
        return (
            bool(self.attending) and traits.cache_holds_all_state and not traits.why_not_in_chunks
        )

    @property
    def why_steps_vary(self) -> str | None:
        """Why one graph cannot stand for every decoding step."""
        if any(hasattr(layer, "compressed_states") for layer in self.streamed):
            return "its indexer's keys grow"
        if not self.streamed or self.streamed != self.attending:
            return "its sliding layers change shape"
        if self.traits.rotary_changes:
            return "its rotation depends on the length"
        return None

    @property
    def records_past(self) -> bool:
        return any(getattr(layer, "record_past", False) for layer in self.stateful)

    def checked_length(self) -> int:
        """The length, once every layer is known to have it."""
        self.take_back()
        length = self.length
        if self.journal.undos and self.passes.current is None:
            cause = "a change to this cache could not be undone"
        elif self.streamed and any(layer.get_seq_length() != length for layer in self.attending):
            cause = (
                "this cache's layers hold unequal lengths, because a compiled forward pass was "
                "interrupted or only some were filled by hand"
            )
        else:
            return length
        raise RuntimeError(f"{cause}; call cache.reset(), or load it again")

    @contextmanager
    def reading(self, prompt_length: int, rotated_as: int | None = None) -> Iterator[None]:
        """Says that the calls in the block are chunks of one prompt, and where it ends. Padding
        makes its last position, `rotated_as` - 1, come earlier than that."""
        earlier, total = (self.prompt_length, self.rotated_as), rotated_as or prompt_length
        try:
            self._announce(prompt_length, total if self.traits.regime(total) else 0)
            yield
        finally:
            self._announce(*earlier)

    def _announce(self, prompt_length: int, rotated_as: int) -> None:
        self.prompt_length, self.rotated_as = prompt_length, rotated_as
        for layer in self.streamed:
            layer.announce(prompt_length)

    def reusable(self, regime: str) -> int:
        """How many leading positions follow from their ids alone, under this rotation."""
        return self.history.reusable(self.length, regime) if self.attending else 0

    def snapshots(self) -> list[dict[int, Snapshot]]:
        """For each row, the streamed layers' sequences, without padding."""
        layers = {index: self.layers[index].snapshots() for index in self.streams}
        return [{index: rows[row] for index, rows in layers.items()} for row in range(self.batch)]

    def checkpoint(self) -> dict[int, State]:
        """Copies of what the layers hold beside their streams."""
        layers = enumerate(self.layers)
        return {index: present_state(layer) for index, layer in layers if not is_stateless(layer)}

    def resume(
        self,
        ids: Tensor,
        snapshots: Sequence[Mapping[int, Snapshot]],
        checkpoint: Mapping[int, State],
        made_by: tuple[ModelState, str],
        real: Tensor | None = None,
    ) -> None:
        """Makes the cache hold ids [batch, length], from each row's snapshots. `made_by` is the
        model's state and the rotation. `real` is like `ids`, and False for padding."""

        def fill() -> None:
            self.journal.on_failure(self._empty, True)
            if self.length:  # an empty one may have been told to record its past
                self._empty(keep_reserve=True)
            for index in self.streams:
                self.layers[index].hold([row[index] for row in snapshots], real)
            model = self.origin.model
            devices = layer_devices(model) if checkpoint else {}
            for index, state in checkpoint.items():
                set_state(self.layers[index], state, ids.shape[1], devices.get(index, model.device))
            self.history.record(0, ids.to(self.history.ids.device), True, made_by[1])
            self.origin.mark(made_by[0])

        self.journal.run(fill)

    def reserve(self, tokens: int, recapture: bool) -> None:
        tokens, history = max(tokens, self.passes.reserved), self.history

        def grow(journal: Journal) -> None:
            for layer in self.streamed:
                if not layer.batch:
                    journal.keep_attributes(layer.stream)
                layer.stream.reserve(tokens, recapture=recapture)
            history.fit(len(history.ids), tokens, history.ids.device)

        together(self.streams.values(), grow)
        self._set_reserved(tokens)

    def crop(self, count: int) -> None:
        if not count:  # `generate` asks at every captured step, so this must not ask the device
            if self.records_past:
                self._change(lambda layer: layer.crop(0), lambda journal: None)
            return
        length = self.checked_length()
        count = min(count, length) if self.attending else count
        cut = partial(self.history.crop, max(length - count, 0), length)
        self._change(lambda layer: layer.crop(-count), cut)

    def reorder(self, choose: Callable[[int], Tensor]) -> None:
        """`choose(batch)` says which row each row becomes a copy of."""
        if self.checked_length():
            rows = choose(self.batch).cpu()  # one wait, and not one for each layer
            history = partial(self.history.reorder, rows, self.batch)
            self._change(lambda layer: layer.reorder_cache(rows), history)

    def clear(self, keep_reserve: bool = False) -> None:
        """Once begun it is finished, even if it is interrupted."""

        def empty() -> None:
            self.journal.on_failure(self._empty, keep_reserve)
            self._empty(keep_reserve)

        self.journal = Journal()
        self.journal.run(empty)

    def note_pass(self, start: int) -> None:
        """Tells the running journal how to undo a forward pass that begins at this length."""
        journal = self.journal
        if not start:  # the batch size and dtype are then free again
            return journal.on_failure(self._empty, True)
        journal.on_failure(self.history.forget, start)
        self._note_states(journal)
        journal.on_failure(self._truncate_streams, start)

    def take_back(self) -> None:
        """Stores any edits to the keys and values that a caller has looked at."""
        if self.passes.lent:
            self._end_loans()

    def _truncate_streams(self, length: int) -> None:
        for layer in self.streamed:
            layer.stream.truncate(length)

    def _note_states(self, journal: Journal) -> None:
        for layer in self.stateful:
            journal.on_failure(put_back(layer, detached(vars(layer))))

    def _empty(self, keep_reserve: bool) -> None:
        # On transformers 5.17 a stock layer's own reset zeroes its tokens, and keeps them.
        del self.layers[len(self._blank) :]  # those that the model has added, and will add again
        reserved = self.passes.reserved if keep_reserve else 0
        for layer, blank in zip(self.layers, self._blank, strict=True):
            with torch.inference_mode(False):  # or a pass outside that mode could not write it
                state = detached(blank)
            if isinstance(layer, StreamedLayer):
                state["stream"] = layer.stream
                layer.stream.reset()
                layer.stream.reserve(reserved)
            put_back(layer, state)()
        self.history = History(self.history.ids.device)
        self.history.fit(1, reserved, self.history.ids.device)
        self._set_reserved(reserved)

    def _change(self, each: Callable[[Any], None], history: Callable[[Journal], None]) -> None:
        """Changes each layer and the history, or undoes it all."""

        def change(journal: Journal) -> None:
            self._note_states(journal)
            for layer in self.layers:
                each(layer)
            history(journal)

        together((layer.stream for layer in self.streamed), change)

    def _set_reserved(self, tokens: int) -> None:
        self.passes.reserved = tokens
        self.passes.compileable = bool(tokens) and not self.why_steps_vary

    @torch.compiler.disable
    def _end_loans(self) -> None:
        if any(layer.edited for layer in self.streamed):
            self.history.forget_ids()
        for layer in self.streamed:
            layer.take_back()
        self.passes.lent = False

"""What a StreamingCache holds, and every change to it. This is the package's own way in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from .._base.options import Options
from .._base.tensors import working_on
from .._stream.checks import checked_order
from .._stream.commit import Change, attempt, commit
from .._stream.lockstep import Lockstep
from .._stream.snapshot import Snapshot
from .._stream.stream import KVStream, unite
from .changes import DeferredStates, detached, put_back
from .history import History
from .identity import ModelState, Origin
from .layers import StreamedLayer
from .passes import Pass, Passes
from .states import State, is_stateless, present_state, set_state, state_names
from .support import is_recurrent, layer_devices
from .traits import Traits

Forward = Callable[..., Any]  # a call of the model, by keywords


class Contents:
    """Keeps the layers and the history at one length, whatever fails or is interrupted."""

    def __init__(self, origin: Origin, options: Options, layers: list[Any], passes: Passes) -> None:
        self.origin, self.options, self.layers, self.passes = origin, options, layers, passes
        self.traits, self.history = Traits.of(origin.model), History(origin.model.device)
        self.driver: Any = None  # makes `generate`'s calls of the model, under `enable`
        self.prompt_length = 0  # of the prompt that is being read, or 0
        self.rotated_as = 0  # the length whose rotation its chunks get, if that is not the usual
        self._changing = False  # if this outlasts a change, that could not be undone
        self._apart = 1  # how many caches the streams were in when they were last united
        self._steps_defer = False  # the last decoding step wrote no recurrent state in place
        self.sort_layers()

    def __getstate__(self) -> dict[str, Any]:
        self.take_back()  # a copy of a lent tensor would not remember its edits
        return vars(self) | {"driver": None, "_apart": 1}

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
    def rows(self) -> list[Lockstep]:
        """The caches that the streams show: one for each device, once they are united."""
        return list(dict.fromkeys(layer.rows for layer in self.streamed if layer.rows))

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
        if self.passes.current is None and (self._changing or any(r.cache.plan for r in self.rows)):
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

        def fill() -> list[Change]:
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
            self.unite()
            return []

        self._change(fill, partial(self._empty, True))

    def unite(self) -> None:
        """Makes the streams views of one cache. Each begins in its own, since only its first keys
        show its shape and device, and goes back to one when it is changed alone."""
        if len(self.rows) <= self._apart:
            return
        sets: dict[Lockstep, dict[int, KVStream]] = {}
        for index, layer in enumerate(self.layers):
            if isinstance(layer, StreamedLayer) and (own := layer.rows):
                leader = next((rows for rows in sets if rows is own or rows.agrees(own)), own)
                sets.setdefault(leader, {})[index] = layer.stream
        for leader, streams in sets.items():
            if len(streams) > len(leader.cache.layers):
                unite(streams)
        self._apart = len(sets)

    def run_pass(self, start: int, tokens: int, current: Pass, forward: Callable[[], None]) -> None:
        """The lengths move, and recurrent states are written, only once `forward` has returned."""
        passes = self.passes
        self.unite()
        held = self.rows if start else []
        defers, deferred = bool(start) and not self.records_past, DeferredStates(self.layers)
        current.deferred = deferred if defers else None

        def end() -> None:
            passes.current = None
            for rows in held:
                rows.held = False

        def run() -> list[Change]:
            passes.current = current
            for rows in held:
                rows.held = True
            forward()
            if not start:
                self.unite()
            if tokens == 1:
                self._steps_defer = deferred.covers_all()
            moves = [change for rows in held for change in rows.completion()]
            return [*moves, *deferred.writes(), end]

        if not start:  # the batch size and dtype are then free again
            return self._change(run, end, partial(self._empty, True))
        stock = self._restoring(tokens == 1 and defers and self._steps_defer)
        streams = [partial(rows.return_to, start) for rows in held]
        self._change(run, end, *streams, partial(self.history.forget, start), *stock)

    def reserve(self, tokens: int, recapture: bool) -> None:
        tokens, history = max(tokens, self.passes.reserved), self.history
        self.take_back()
        self.unite()
        for stream in {layer.rows or layer: layer.stream for layer in self.streamed}.values():
            stream.reserve(tokens, recapture=recapture)
        history.fit(len(history.ids), tokens, history.ids.device)
        self._set_reserved(tokens)

    def crop(self, count: int) -> None:
        if not count:  # `generate` asks at every captured step, so this must not ask the device
            if self.records_past:
                self._change_layers(lambda layer: layer.crop(0), lambda rows: [], list)
            return
        length = self.checked_length()
        count = min(count, length) if self.attending else count
        kept = max(length - count, 0)
        self._change_layers(
            lambda layer: layer.crop(-count),
            lambda rows: rows.truncation(kept),
            lambda: [partial(self.history.forget, kept)],
        )

    def reorder(self, choose: Callable[[int], Tensor]) -> None:
        """`choose(batch)` says which row each row becomes a copy of."""
        if self.checked_length():
            batch = self.batch
            chosen = choose(batch).cpu()  # one wait, and not one for each layer
            order = checked_order(chosen, batch)
            self._change_layers(
                lambda layer: layer.reorder_cache(chosen),
                lambda rows: rows.reordering(order),
                lambda: [self.history.reordering(chosen, batch)],
            )

    def clear(self, keep_reserve: bool = False) -> None:
        commit([partial(self._empty, keep_reserve)])

    def take_back(self) -> None:
        """Stores any edits to the keys and values that a caller has looked at."""
        if self.passes.lent and self.passes.current is None:
            self._end_loans()

    def _change(self, prepare: Callable[[], list[Change]], *undo: Change) -> None:
        def begin() -> list[Change]:
            self._changing = True
            return [*prepare(), settle]

        settle = partial(setattr, self, "_changing", False)
        attempt(begin, *undo, settle)

    def _change_layers(
        self,
        stock: Callable[[Any], None],
        streams: Callable[[Lockstep], list[Change]],
        history: Callable[[], list[Change]],
    ) -> None:
        """What transformers' layers hold changes at once, and is put back if anything fails."""

        def prepare() -> list[Change]:
            self.passes.together = True
            for layer in self.stateful:
                stock(layer)
            changes = history()
            for rows in self.rows:
                with working_on(rows.device):
                    changes += streams(rows)
            return [*changes, end]

        end = partial(setattr, self.passes, "together", False)
        self._change(prepare, end, *self._restoring())

    def _restoring(self, deferred: bool = False) -> list[Change]:
        return [put_back(layer, detached(vars(layer), deferred)) for layer in self.stateful]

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
        self._changing, self._apart = False, 1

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


def is_ours(value: object) -> bool:
    """Whether it is a StreamingCache, for the modules that that class itself needs."""
    return isinstance(value, Cache) and isinstance(getattr(value, "contents", None), Contents)

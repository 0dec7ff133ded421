"""The runner: it admits generations, reads their prompts in chunks and decodes them together."""

import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from .._base.options import REUSE_DEVICE, parse_size
from .._base.tensors import synchronize
from .._hf.cache import StreamingCache
from .._hf.contents import Contents
from .._hf.feeding import default_chunk
from .._hf.identity import ModelState, unwrapped
from .._reuse.library import Library
from .._stream.stats import Stats
from .generation import Finish, Generation
from .libraries import open_library
from .reading import Reading, ScopedLibrary
from .rows import SeparateRows, SharedRows, rows_for
from .running import Running, Waiting

_ANSWER_ROOM = 1024  # tokens of an answer that admission counts; a longer one takes more as it goes
_MOST_READERS = 32  # rows for the prompts of a batch
_STATS_SECONDS = 1.0  # between two readings of the pools' counters, which wait for the device
_NO_MEMORY = (MemoryError, torch.OutOfMemoryError)


class DeviceError(RuntimeError):
    """The device has failed, and only a new process can use it again."""


@dataclass(frozen=True)
class Counters:
    waiting: int = 0
    running: int = 0
    requests: int = 0  # these are totals; a request counts once it has ended
    failed: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    passes: int = 0
    ram_bytes: int = 0  # of kept prompts
    disk_bytes: int = 0
    cache: Stats = field(default_factory=Stats)


class Runner:
    """One thread runs it. `submit`, `counters`, `close` and `Generation.cancel` are for any thread.
    The model must not change meanwhile."""

    def __init__(
        self,
        kind: Contents,
        state: ModelState,
        rows: SharedRows | SeparateRows,
        library: Library | None,
        chunk: int | None = None,
        context: int | None = None,
    ) -> None:
        """`kind` is the contents of any StreamingCache with the right model and options."""
        model = kind.origin.model
        self._traits, self._options, self._device = kind.traits, kind.options, model.device
        self._state, self._rows, self._library = state, rows, library
        self._resumes = kind.can_resume
        self._stateful = not self._resumes or kind.needs_checkpoints
        self._chunk, self._context = chunk or default_chunk(model.device), context
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._changed = threading.Condition()  # guards the next two
        self._arrived: list[Generation] = []
        self._closed = False
        self._waiting: list[Waiting] = []
        self._running: list[Running] = []
        self._full = False  # the first in line did not fit, and nothing has ended since
        self._long_reads_from = self._stats_at = 0.0  # by time.monotonic
        self._totals = Counters()

    @classmethod
    def open(
        cls,
        model: Any,
        *,
        rows: int = 8,
        context: int | None = None,
        chunk: int | None = None,
        reuse_ram: int | str = "4g",
        reuse_device: int | str = REUSE_DEVICE,
        reuse_dir: Any = None,
        reuse_disk: int | str = "32g",
        **options: Any,
    ) -> Self:
        """Runs up to `rows` generations at once, each of at most `context` tokens in all. The other
        arguments are those of `enable`."""
        model, count = unwrapped(model), parse_size("rows", rows)
        cache = StreamingCache(model, **options)
        library = open_library(cache.contents, reuse_ram, reuse_device, reuse_dir, reuse_disk)
        kind, state = cache.contents, ModelState(model)
        return cls(kind, state, rows_for(kind, state, count, context), library, chunk, context)

    @classmethod
    def for_prompts(
        cls, kind: Contents, state: ModelState, rows: int, library: Library, chunk: int
    ) -> Self:
        """One that only reads, and so captures nothing."""
        return cls(kind, state, rows_for(kind, state, min(rows, _MOST_READERS)), library, chunk)

    @classmethod
    def on(cls, cache: StreamingCache, library: Library | None, chunk: int | None) -> Self:
        """Runs one generation at a time in this cache, and goes on from what it holds."""
        kind, state = cache.contents, ModelState(cache.contents.origin.model)
        return cls(
            kind, state, SeparateRows(kind, state, 1, "it has one row", cache), library, chunk
        )

    @property
    def why_turns(self) -> str | None:
        """Why generations take turns, and do not share passes."""
        return self._rows.why_turns

    @property
    def shares_passes(self) -> bool:
        return not self.why_turns

    def warm_up(self) -> None:
        """Captures the graphs that a first request would wait for."""
        self._rows.warm_up()

    def submit(self, generation: Generation) -> None:
        prompt, total = generation.prompt, len(generation.prompt) + generation.max_tokens
        if not len(prompt):
            raise ValueError("the prompt is empty; give it at least one token")
        if self._context and total > self._context:
            raise ValueError(
                f"the prompt and its answer come to {total} tokens, and the context is "
                f"{self._context}; shorten either"
            )
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:  # on a GPU it would end them all
            raise ValueError(f"token ids must be from 0 to {self._vocabulary - 1}")
        with self._changed:
            if self._closed:
                raise RuntimeError("the runner is closed")
            self._arrived.append(generation)
            self._changed.notify()

    def counters(self) -> Counters:
        waiting = len(self._arrived) + len(self._waiting)
        return replace(self._totals, waiting=waiting, running=len(self._running))

    def close(self) -> None:
        """Makes `run_forever` cancel every generation, and return."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run_forever(self) -> None:
        """Until `close`. It raises what it cannot recover from, once every generation has ended."""
        try:
            while not self._closed:
                self.drain()
                self.rest()
                with self._changed:
                    self._changed.wait_for(lambda: self._arrived or self._closed)
        except BaseException as error:
            self.close()
            self._abandon(error)
            raise
        self._cancel_all()

    @torch.inference_mode()
    def drain(self) -> None:
        """Until there is nothing to do. After Ctrl-C every generation is cancelled."""
        try:
            while not self._closed and self.step():
                if time.monotonic() > self._stats_at:
                    self._read_stats()
        except KeyboardInterrupt:
            self._cancel_all()
            raise

    @torch.inference_mode()
    def rest(self) -> None:
        """Gives back the memory that an idle runner does not need."""
        self._rows.rest()
        self._read_stats()

    @torch.inference_mode()
    def step(self) -> bool:
        """Ends what is cancelled, admits what fits, and advances the rest by a token or a chunk.
        Returns whether anything is left."""
        self._take_arrivals()
        for each in self._entered():
            if each.generation.cancelled:
                self._end(each, "cancelled")
        self._admit()
        ready = [each for each in self._running if not each.stalled]
        decoding = [each for each in ready if not each.unread]
        reading = self._next_readers([each for each in ready if each.unread], bool(decoding))
        began = time.monotonic()
        if self.shares_passes:
            self._advance(decoding + reading)
        else:
            for each in decoding + reading:
                self._advance([each])
        if decoding and any(each in self._running and each.unread for each in reading):
            self._check_device()  # so that the clock has seen the chunk
            self._long_reads_from = 2 * time.monotonic() - began
        return bool(self._arrived or self._waiting or self._running)

    def _entered(self) -> list[Waiting | Running]:
        return [*self._waiting, *self._running]

    def _take_arrivals(self) -> None:
        with self._changed:
            new = [Waiting(generation, self._traits) for generation in self._arrived]
            self._waiting, self._arrived = self._waiting + new, []
        self._introduce(new, self._running)

    def _introduce(self, waiting: Sequence[Waiting], running: Sequence[Running]) -> None:
        for leader in running if self._resumes else ():
            for each in waiting:
                each.consider(leader)
            self._hand_down(leader)

    def _hand_down(self, leader: Running, ending: bool = False) -> None:
        """Gives the generations that wait for `leader` what it has read for them."""
        given: dict[int, Any] = {}
        for each in self._waiting:
            if each.leader is leader and (ending or leader.held >= each.awaited):
                length, each.leader, each.awaited = each.awaited, None, 0
                given[length] = given.get(length) or leader.resumption(length)
                each.inherited = max(each.inherited, given[length], key=lambda r: r.length)

    def _admit(self) -> None:
        """In order of arrival, but for those that wait for another's reading."""
        while self._rows.free and not self._full:
            if (first := next((each for each in self._waiting if not each.leader), None)) is None:
                return
            try:
                running = self._start(first)
            except Exception as error:
                if isinstance(error, _NO_MEMORY) and self._running:
                    self._full = True
                elif not (isinstance(error, _NO_MEMORY) and self._free_kept_prompts()):
                    self._fail(first, error)
                continue
            self._running.append(running)
            self._waiting.remove(first)
            self._introduce(self._waiting, [running])
            self._guarded(running, running.begin)

    def _start(self, waited: Waiting) -> Running:
        generation, library = waited.generation, self._library
        scope = library.scope(self._state, waited.regime) if library and self._resumes else None
        source = ScopedLibrary(library, scope, waited.regime) if library and scope else None
        skippable = waited.prompt[: generation.skippable]
        reading = Reading(source, skippable, self._stateful, self._chunk, generation.stops)
        start = max(reading.resumption(), waited.inherited, key=lambda each: each.length)
        room = generation.needed + min(generation.max_tokens, _ANSWER_ROOM)
        row = self._rows.open(generation.prompt, start, room)
        running = Running(waited, row, reading, self._traits, self._options)
        running.turn = self._totals.passes
        return running

    def _next_readers(self, readers: list[Running], others_decode: bool) -> list[Running]:
        """They take turns, as many at once as fit in one chunk. After a chunk of a long prompt,
        those that decode get as much time as it took."""
        if others_decode and time.monotonic() < self._long_reads_from:
            readers = [each for each in readers if each.unread <= self._chunk]
        chosen: list[Running] = []
        room = self._chunk
        for each in sorted(readers, key=lambda each: each.turn):
            piece = each.piece()
            # A row of logits costs far more than a token.
            cost = max(len(piece.tokens), piece.logits * self._chunk // Running.MOST_SCORED)
            if not chosen or (self.shares_passes and cost <= room):
                chosen.append(each)
                room -= cost
        return chosen

    def _advance(self, members: list[Running]) -> None:
        """One pass. If it fails it has changed nothing, and each member tries alone."""
        if not members:
            return
        pieces, logits = [each.piece() for each in members], None
        try:
            logits = self._rows.run(pieces)
        except Exception as error:
            self._check_device()
            if len(members) == 1:
                return self._stall_or_fail(members[0], error)
        if logits is None:
            for each in members:
                self._advance([each])
            return
        self._count(passes=1)
        for each, piece, own in zip(members, pieces, logits, strict=True):
            each.turn = self._totals.passes + 0.5  # after those that arrive during this pass
            self._guarded(each, each.took, piece, own)

    def _guarded(self, running: Running, action: Callable[..., None], *args: Any) -> None:
        """Runs something of one generation's own, which may end it."""
        generation, answered = running.generation, len(running.generation.tokens)
        try:
            action(*args)
            self._hand_down(running)
        except Exception as error:
            return self._fail(running, error)
        if len(generation.tokens) > answered:
            self._count(generated_tokens=1)
        if generation.finish:
            self._end(running, generation.finish)

    def _stall_or_fail(self, running: Running, error: Exception) -> None:
        if isinstance(error, _NO_MEMORY):
            if any(not each.stalled for each in self._running if each is not running):
                running.stalled = self._full = True
                return
            if self._free_kept_prompts():
                return
        self._fail(running, error)

    def _free_kept_prompts(self) -> bool:
        """The last resort before a generation fails for lack of memory."""
        if not (self._library and (self._library.ram_bytes or self._library.device_bytes)):
            return False
        self._library.release()
        return True

    def _fail(self, which: Waiting | Running, error: Exception) -> None:
        self._check_device()
        if isinstance(error, _NO_MEMORY):
            traceback.clear_frames(error.__traceback__)  # their variables hold what was taken
        which.generation.error = error
        self._end(which, "failed")

    def _check_device(self) -> None:
        """After an illegal access or a failed assertion, every later call of CUDA fails too."""
        try:
            synchronize(self._device)
        except RuntimeError as error:
            raise DeviceError(f"{self._device} has failed: {error}") from error

    def _end(self, which: Waiting | Running, finish: Finish) -> None:
        generation = which.generation
        if isinstance(which, Running):
            try:
                self._hand_down(which, ending=True)
                if generation.wants_snapshots:
                    generation.snapshots = which.row.snapshots()
                which.reading.keep(which.row, which.tokens)
            except _NO_MEMORY as error:  # the answer is worth more
                warnings.warn(f"this prompt is not kept: {error}", stacklevel=2)
            self._running.remove(which)
            try:
                self._rows.close(which.row)
            finally:
                self._report(generation, finish, admitted=True)
        else:
            self._waiting.remove(which)
            self._report(generation, finish, admitted=False)
        self._full = False
        for each in self._running:
            each.stalled = False

    def _report(self, generation: Generation, finish: Finish, admitted: bool) -> None:
        generation.finish, library = finish, self._library
        self._count(requests=1, failed=finish == "failed", reused_tokens=generation.reused)
        self._count(prompt_tokens=len(generation.prompt) * admitted)
        if library:
            sizes = {"ram_bytes": library.ram_bytes, "disk_bytes": library.disk_bytes}
            self._totals = replace(self._totals, **sizes)  # type: ignore[arg-type]
        try:
            if generation.on_end:
                generation.on_end(generation)
        except Exception:
            traceback.print_exc()  # there is nobody left to tell

    @torch.inference_mode()
    def _cancel_all(self) -> None:
        self._take_arrivals()
        for each in self._entered():
            self._end(each, "cancelled")

    def _abandon(self, error: BaseException) -> None:
        """Fails every generation, without touching the device."""
        entered = [each.generation for each in self._entered()]
        left, self._arrived, self._waiting, self._running = self._arrived + entered, [], [], []
        for generation in left:
            generation.error = error
            self._report(generation, "failed", admitted=False)

    def _count(self, **more: int) -> None:
        sums: dict[str, Any] = {name: getattr(self._totals, name) + n for name, n in more.items()}
        self._totals = replace(self._totals, **sums)

    def _read_stats(self) -> None:
        self._totals = replace(self._totals, cache=self._rows.stats())
        self._stats_at = time.monotonic() + _STATS_SECONDS

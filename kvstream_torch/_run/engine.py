"""The engine: it admits generations, reads their prompts in chunks and decodes them together.

This file follows a request from its prompt to its last token: `submit`, `_admit`, `_advance` for
each pass with `_take` for its own part, and `_end`. What happens when a pass fails comes last.
"""

import math
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.ram import is_out_of_memory
from .._base.tensors import on_device, synchronize
from .._hf.graphs import Graphs
from .._hf.identity import ModelState
from .._hf.rows.anatomy import Anatomy
from .._hf.rows.base import Resumption, RowInput, Rows
from .._hf.rows.separate import SeparateRows
from .._hf.rows.shared import STEP_TOKENS, SharedRows
from .._reuse.library import Library
from .._stream.stats import Stats
from .drafts import token_cost, worth_checking
from .generation import Finish, Generation
from .keeping import if_memory_allows
from .logprobs import Logprobs, fetch_tables, with_logprobs
from .progress import MOST_SCORED, Progress

_ANSWER_ROOM = 1024  # tokens of an answer that admission counts; a longer one takes more as it goes
_LEAST_CHUNK = 128
_STATS_SECONDS = 1.0  # between two readings of the pools' counters, which wait for the device
_DISK_SECONDS = 0.1  # the longest sleep while only the disk has work

Lines = list[list[float]]  # a table of `with_logprobs`, on the host


class DeviceError(RuntimeError):
    """The device has failed, and only a new process can use it again."""


@dataclass(frozen=True)
class Counters:
    waiting: int = 0
    running: int = 0
    requests: int = 0  # these are totals; a request counts once it has ended
    failed: int = 0
    parked: int = 0  # times that one gave up its memory to others
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    passes: int = 0
    ram_bytes: int = 0  # of kept prompts
    disk_bytes: int = 0
    cache: Stats = field(default_factory=Stats)


class Engine:
    """One thread runs it. `submit`, `counters`, `close` and `Generation.cancel` are for any thread.
    The model must not change meanwhile."""

    def __init__(
        self,
        anatomy: Anatomy,
        state: ModelState,
        library: Library,
        rows: int,
        context: int | None,
        chunk: int,
        *,
        drafts: bool = True,
        graphs: bool = True,
        lingers: bool = False,
    ) -> None:
        """Runs up to `rows` generations at once, each of at most `context` tokens in all. With
        `lingers` there is one row, which passes from each generation to the next as it is."""
        self.anatomy, self.state, self.library = anatomy, state, library
        self.context, self.chunk, self._lingers = context, chunk, lingers
        model, self.why_turns = anatomy.model, anatomy.why_turns
        self.graphs = Graphs(model, graphs and bool(context), self.why_turns)
        self.rows: Rows = (
            SeparateRows(anatomy, rows, state)
            if self.why_turns
            else SharedRows(anatomy, rows, context, self.graphs)
        )
        self._token_cost = token_cost(model) if drafts else None
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._lock, self._woken = threading.Lock(), threading.Event()  # the lock guards these two:
        self._arrived: list[Generation] = []
        self._closed = False
        self._entered: list[Progress] = []  # in order of arrival, with a row or waiting for one
        self._last: Progress | None = None  # has ended, and lingers in its row
        self._capacity = self._most = self.rows.free  # fewer may run while memory is short
        self._long_reads_from, self._stats_at = 0.0, math.inf  # by time.monotonic
        self._totals: Counter[str] = Counter()
        self._stats = Stats()
        library.wake = self._woken.set

    def submit(self, generation: Generation) -> None:
        prompt, total = generation.prompt, len(generation.prompt) + generation.max_tokens
        if not len(prompt):
            raise ValueError("the prompt is empty; give it at least one token")
        if self.context and total > self.context:
            raise ValueError(
                f"the prompt and its answer come to {total} tokens, and the context is "
                f"{self.context}; shorten either"
            )
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:  # on a GPU it would end them all
            raise ValueError(f"token ids must be from 0 to {self._vocabulary - 1}")
        with self._lock:
            if self._closed:
                raise RuntimeError("the engine is closed")
            self._arrived.append(generation)
        self._woken.set()

    def follow(self, tokens: Mapping[Generation, int]) -> None:
        """Gives each of these generations, which have no sampler, its next token."""
        for each in self._entered:
            if each.generation in tokens:
                each.add(tokens[each.generation])

    def counters(self) -> Counters:
        """The pools' are as of the last rest, or of the last second once someone has asked."""
        entered, library = list(self._entered), self.library
        self._stats_at = min(self._stats_at, time.monotonic() + _STATS_SECONDS)
        running = sum(each.row >= 0 for each in entered)
        now = {"waiting": len(self._arrived) + len(entered) - running, "running": running}
        now |= {"ram_bytes": library.ram_bytes, "disk_bytes": library.disk_bytes}
        return Counters(**dict(self._totals) | now, cache=self._stats)

    def close(self) -> None:
        """Makes `run_forever` cancel every generation, and return."""
        with self._lock:
            self._closed = True
        self._woken.set()

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Reads a chunk, which takes the most memory of any pass, and captures the graphs that a
        first request would wait for."""
        tokens = [1] * min(self.chunk, self.context or self.chunk)
        row = self.rows.open(tokens, len(tokens), Resumption(), len(tokens))
        try:
            self.rows.run([RowInput(row, tokens, 1, is_step=False)])
        finally:
            self.rows.close(row)
        self.rows.capture_all(drafts=self._token_cost is not None)

    def run_forever(self) -> None:
        """Until `close`. It raises what it cannot recover from, once every generation has ended."""
        try:
            while not self._closed:
                self.drain()
                self.rest()
                if not self._closed:
                    self._woken.wait()
            self.cancel_all()
        except BaseException as error:
            self.close()
            self._abandon(error)
            raise
        finally:
            self.library.flush()

    @torch.inference_mode()
    def drain(self) -> None:
        """Until there is nothing to do. After Ctrl-C every generation is cancelled."""
        try:
            while not self._closed and self._step_or_shed():
                pass
        except KeyboardInterrupt:
            self.cancel_all()
            raise

    @torch.inference_mode()
    def rest(self) -> None:
        """Gives back the memory that an idle engine does not need."""
        with if_memory_allows("idle memory is not given back"):
            self._stats = self.rows.stats()
            self.rows.rest()

    @torch.inference_mode()
    def cancel_all(self) -> None:
        self._take_arrivals()
        for each in reversed(self._entered[:]):  # those that follow another go first
            self._end(each, "cancelled")

    @torch.inference_mode()
    def step(self) -> bool:
        """Ends what is cancelled, admits what fits, and advances the rest by a chunk, a token or a
        draft. Returns whether anything is left to do."""
        self._woken.clear()
        self.library.tend()
        self._take_arrivals()
        for each in self._entered[:]:
            if each.generation.cancelled:
                self._end(each, "cancelled")
        self._admit()
        ready = [each for each in self._running() if each.is_ready]
        decoding = [each for each in ready if each.unread <= 1]
        # No clock may steer a caller's own loop, whose tensor-parallel ranks must keep in step.
        streaming = any(each.generation.sampler for each in decoding)
        reading = self._next_readers([each for each in ready if each.unread > 1], streaming)
        began = time.monotonic()
        for members in self._passes(reading, decoding):
            self._advance([each for each in members if each.row >= 0])
        if streaming and any(each.row >= 0 and each.unread for each in reading):
            self._long_reads_from = 2 * time.monotonic() - began
        if self._entered and len(self._running()) < len(self._entered) and not ready:
            self._woken.wait(_DISK_SECONDS)
        return bool(self._arrived) or any(each.is_ready for each in self._entered)

    def _running(self) -> list[Progress]:
        return [each for each in self._entered if each.row >= 0]

    def _take_arrivals(self) -> None:
        with self._lock:
            new = [Progress(each, self.anatomy, self.rows, self.chunk) for each in self._arrived]
            self._entered, self._arrived = self._entered + new, []
        for leader in self._running() if new else ():
            self._introduce(leader, new)

    def _introduce(self, leader: Progress, waiting: Sequence[Progress]) -> None:
        """Those that share text with `leader` wait for it to be read once."""
        for each in waiting if self.anatomy.resumes else ():
            each.consider(leader)
        self._hand_down(leader)

    def _hand_down(self, leader: Progress, leaving: bool = False) -> None:
        given: dict[int, Resumption] = {}
        for each in self._entered:
            if each.leader is leader and (leaving or leader.held >= each.awaited):
                length, each.leader, each.awaited = each.awaited, None, 0
                with if_memory_allows("shared text is read again"):
                    given[length] = given.get(length) or leader.resumption(length)
                    each.offer(given[length])

    def _admit(self) -> None:
        """In order of arrival, but for those that wait for the disk or for another's reading."""
        running, loading = len(self._running()), 0
        for each in [each for each in self._entered if each.row < 0]:
            if running >= self._most or loading >= self._most:
                return
            try:
                if each.leader:
                    continue
                if not self._has_start(each):
                    loading += 1
                    continue
                self._open_row(each, alone=not running)
            except Exception as error:
                return self._not_admitted(each, error, running)
            self._guarded(each, self._begin, each)
            if each.row >= 0:
                running += 1
                self._introduce(each, [other for other in self._entered if other.row < 0])

    def _has_start(self, each: Progress) -> bool:
        """Asks the library for its longest prefix. False until the disk has answered."""
        generation, library = each.generation, self.library
        if each.parked:
            if (parked := each.parked.poll()) is None:
                return False
            (snapshots, each.checkpoints), each.parked = parked, None
            checkpoint = each.checkpoints.get(each.held, {})
            each.start = Resumption(each.held, snapshots, checkpoint)
        elif not each.begun and self.anatomy.resumes:
            if not each.lookup:
                each.scope = library.scope(self.state, each.regime, tenant=generation.tenant)
                if not each.scope:
                    return True
                skippable = each.prompt[: generation.skippable]
                each.lookup = library.look_up(each.scope, skippable, self.anatomy.stateful)
            if (found := each.lookup.poll()) is None:
                return False
            each.lookup, each.marks = None, set(found.marks)
            each.offer(Resumption(found.length, found.snapshots, found.checkpoint))
        return True

    def _open_row(self, each: Progress, alone: bool) -> None:
        """Beside others it starts only if there is room for some of its answer too."""
        if (last := self._last) and self._inherits_row(each, last):
            return
        answer = min(each.generation.max_tokens, 0 if alone else _ANSWER_ROOM)
        room = max(each.generation.needed + answer, each.start.length)
        row = self.rows.open(each.tokens, each.prompt_length, each.start, room)
        each.row, each.held = row, each.start.length

    def _inherits_row(self, each: Progress, last: Progress) -> bool:
        shared = last.shares(each, last.reusable()) * self.anatomy.traits.cache_holds_all_state
        goes_on = last.is_whole and (shared == last.held or not self.anatomy.stateful)
        if inherits := goes_on and shared >= max(each.start.length, 1):
            self.rows.reopen(last.row, each.prompt_length, shared)
            each.row, each.held = last.row, shared
        else:
            each.offer(last.resumption(shared))
            self.rows.close(last.row)
        self._last = None
        return inherits

    def _begin(self, each: Progress) -> None:
        generation, each.turn = each.generation, self._totals["passes"]
        if not self.anatomy.stateful:
            each.start = Resumption()  # the row can go back by itself
        if not each.begun:
            each.begun, generation.reused = True, each.held
            if generation.on_chunk:
                generation.on_chunk(each.held)
            if not each.unread:
                generation.finish = "length"

    def _next_readers(self, readers: list[Progress], others_decode: bool) -> list[Progress]:
        """They take turns, as many at once as fit in one chunk. After a chunk of a long prompt,
        those that decode get as much time as it took."""
        if others_decode and time.monotonic() < self._long_reads_from:
            readers = [each for each in readers if each.unread <= self.chunk]
        chosen: list[Progress] = []
        room = self.chunk
        for each in sorted(readers, key=lambda each: each.turn):
            given = each.next_input()
            # A line of logits costs far more than a token.
            cost = max(len(given.tokens), given.logits * self.chunk // MOST_SCORED)
            if not chosen or cost <= room:
                chosen.append(each)
                room -= cost
        return chosen

    def _passes(self, reading: list[Progress], decoding: list[Progress]) -> list[list[Progress]]:
        """Chunks go first, so that the step's wait for the device covers them."""
        apart = [] if self.anatomy.packs else reading
        members = decoding if apart else decoding + reading
        alone = [each for each in members if self.why_turns or each.held < each.alone_until]
        return [*([each] for each in apart + alone), [x for x in members if x not in alone]]

    def _advance(self, members: list[Progress]) -> None:
        """One pass of the model, and one wait for the device."""
        if not members:
            return
        drafts = self._drafts(members)
        inputs = [each.next_input(draft) for each, draft in zip(members, drafts, strict=True)]
        try:
            outputs = zip(members, drafts, self.rows.run(inputs), strict=True)
            tables = [table for output in outputs for table in self._tables(*output)]
            lines = fetch_tables(tables)
        except Exception as error:
            return self._recover(members, inputs, error)
        self._totals["passes"] += 1
        for at, (each, given, draft) in enumerate(zip(members, inputs, drafts, strict=True)):
            fed = len(given.tokens) - len(draft)
            self._guarded(each, self._take, each, fed, draft, *lines[2 * at : 2 * at + 2])
        if time.monotonic() > self._stats_at:
            self._stats_at = time.monotonic() + _STATS_SECONDS
            self._stats = self.rows.stats()

    def _drafts(self, members: list[Progress]) -> list[Sequence[int]]:
        rows, cost = self.rows, self._token_cost
        if cost is None or rows.is_traced or not (widths := rows.widths(len(members))):
            return [()] * len(members)
        guesses = [each.guess() for each in members]
        return worth_checking(guesses, widths, rows.pads, cost, STEP_TOKENS)

    def _tables(
        self, each: Progress, draft: Sequence[int], logits: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """On the device: the scores of the prompt's tokens, and the tokens that are chosen."""
        generation, scores, chosen = each.generation, None, None
        end = each.held + len(logits)
        if each.is_scoring:
            following = on_device(each.tokens[each.held + 1 : end + 1], logits.device, torch.int64)
            scores = with_logprobs(
                following, logits[: len(following)], generation.alternatives or 0
            )
            logits = logits[len(following) :] if generation.max_tokens else logits[:0]
        if len(logits) and generation.sampler:
            tokens = generation.sampler.choose(logits, draft)
            chosen = with_logprobs(tokens, logits[: len(tokens)], generation.alternatives)
        elif len(logits):
            generation.logits = logits[0].clone()
        return scores, chosen

    def _take(
        self, each: Progress, fed: int, draft: Sequence[int], scores: Lines, chosen: Lines
    ) -> None:
        """A generation's own part of a pass, in which it fed so many tokens and then a draft."""
        generation, start, was_reading = each.generation, each.held, each.unread
        each.held, each.turn = start + fed, self._totals["passes"] + 0.5  # after new arrivals
        try:
            if scores and generation.on_scores:
                each.scored = each.held
                generation.on_scores(start + 1, [Logprobs.read(line) for line in scores])
            if was_reading and generation.on_chunk and not generation.tokens:
                generation.on_chunk(each.held)
            self._answer(each, draft, chosen)
        finally:
            self.rows.keep(each.row, each.held)
        if not generation.max_tokens and not each.unread:
            generation.finish = "length"
        if generation.finish:
            return
        with if_memory_allows("a checkpoint is left out"):
            each.reached()
        self._hand_down(each)
        if each.must_restart():
            each.restart()
            self._leave_row(each)

    def _answer(self, each: Progress, draft: Sequence[int], chosen: Lines) -> None:
        """Takes the chosen tokens for as long as they agree with the draft."""
        generation, accepted = each.generation, 0
        for line in chosen:
            assert generation.sampler is not None
            generation.sampler.accept(token := int(line[0]))
            each.add(token)
            self._totals["generated_tokens"] += 1
            logprobs = None if generation.alternatives is None else Logprobs.read(line)
            if generation.on_token and generation.on_token(token, logprobs):
                generation.finish = "stop"
            elif len(generation.tokens) == generation.max_tokens:
                generation.finish = "length"
            if generation.finish or line is chosen[-1] or token != draft[accepted]:
                break
            each.held, accepted = each.held + 1, accepted + 1
        if draft:
            each.drafter.learn(len(draft), accepted)
            self._totals.update(drafted_tokens=len(draft), accepted_tokens=accepted)

    def _guarded(self, each: Progress, action: Callable[..., None], *args: Any) -> None:
        """Runs something of one generation's own, which may end it."""
        try:
            action(*args)
        except Exception as error:
            return self._fail(each, error)
        if finish := each.generation.finish:
            self._end(each, finish)

    def _end(self, each: Progress, finish: Finish) -> None:
        """What it has read is kept, however it ends."""
        generation = each.generation
        if each.row >= 0:
            self._hand_down(each, leaving=True)
            try:
                if generation.wants_ending:
                    generation.ending = each.now()
                with if_memory_allows("this prompt is not kept"):
                    self._keep(each)
            except Exception as error:
                generation.error, finish = generation.error or error, "failed"
        for pending in (each.lookup, each.parked):
            if pending:
                pending.cancel()
        self._entered = [other for other in self._entered if other is not each]
        self._most = self._capacity
        try:
            if each.row >= 0 and self._lingers:
                self._last = each
            elif each.row >= 0:
                self.rows.close(each.row)
                each.row = -1
        finally:
            self._report(generation, finish, each.begun)

    def _keep(self, each: Progress) -> None:
        if not each.scope or not (length := each.reusable()):
            return
        now, checkpoints = each.generation.ending, None
        now = now if now.length else each.now()
        if self.anatomy.stateful:
            checkpoints = each.checkpoints | {now.length: dict(now.checkpoint)}
        tokens = np.array(each.tokens[: min(length, now.length)], np.int32)
        self.library.keep(each.scope, tokens, now.snapshots, checkpoints)

    def _report(self, generation: Generation, finish: Finish, begun: bool) -> None:
        generation.finish, read = finish, len(generation.prompt) * begun
        self._totals.update(requests=1, failed=finish == "failed")
        self._totals.update(prompt_tokens=read, reused_tokens=generation.reused)
        try:
            if generation.on_end:
                generation.on_end(generation)
        except Exception:
            traceback.print_exc()  # there is nobody left to tell

    def _recover(self, members: list[Progress], inputs: list[RowInput], error: Exception) -> None:
        """After a failed pass, its members try again: with more room, or each alone."""
        self._check_device(error)
        if is_out_of_memory(error):
            helps = self._makes_room(error) or self._does_less(members, inputs)
        else:
            helps = False
        if not helps and len(members) == 1:
            return self._fail(members[0], error)
        for each, given in zip(members, inputs, strict=True):
            if not helps:
                each.alone_until = each.held + len(given.tokens)
            if each.row >= 0 and not each.is_whole:
                self._set_back(each)

    def _step_or_shed(self) -> bool:
        """An allocation that fails outside any pass costs at most the newest request."""
        try:
            return self.step()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if self._makes_room(error):
                return True
            if self._arrived:
                (newest := self._arrived.pop()).error = error
                self._report(newest, "failed", begun=False)
            elif self._entered:
                self._fail(self._entered[-1], error)
            return bool(self._arrived or self._entered)

    def _not_admitted(self, each: Progress, error: Exception, running: int) -> None:
        self._check_device(error)
        if not is_out_of_memory(error):
            self._fail(each, error)
        elif self.library.busy:  # RAM will come back, and the others go on meanwhile
            return
        elif not self._makes_room(error, spared=each):
            if running and each.can_wait:
                self._most = running
                self._set_aside(each)
            else:
                self._fail(each, error)
        self._woken.set()  # there is something to try again at once

    def _makes_room(self, error: Exception, spared: Progress | None = None) -> bool:
        """Gives up one thing that no running generation needs. False if there is none."""
        library, on_device = self.library, isinstance(error, torch.OutOfMemoryError)
        if library.free_device() if on_device else library.push_out():
            self.rows.rest()
            return True
        if library.busy:
            self._woken.wait(_DISK_SECONDS)
            return True
        waiting = (each for each in reversed(self._entered) if each.row < 0 and each is not spared)
        if holder := next((each for each in waiting if each.start.length), None):
            self._set_aside(holder)
        return bool(holder)

    def _does_less(self, members: list[Progress], inputs: list[RowInput]) -> bool:
        """Gives up drafts, or a row, or half of a chunk. False if there is nothing to give up."""
        running, newest = self._running(), self._running()[-1]
        if len(running) > 1 and newest.can_wait:
            self._most = len(running) - 1
            self._set_back(newest)
            self._set_aside(newest)
            self.rows.rest()
            return True
        if any(given.is_step and len(given.tokens) > 1 for given in inputs):
            self._token_cost = None
            warnings.warn("memory is short, so no more tokens are drafted", stacklevel=2)
            return True
        longest = max(len(given.tokens) for given in inputs)
        if longest <= _LEAST_CHUNK or self.anatomy.traits.why_not_in_chunks:
            return False
        for each in members:
            each.chunk = longest // 2
        warnings.warn(
            f"memory is short, so a prompt is read {longest // 2} tokens at a time", stacklevel=2
        )
        return True

    def _set_back(self, each: Progress) -> None:
        """It leaves its row, and will go on from the latest state that it can."""
        if self.anatomy.resumes:
            with if_memory_allows("a request goes back to an earlier token"):
                each.start = each.now()
        self._leave_row(each)

    def _leave_row(self, each: Progress) -> None:
        for other in self._entered:
            if other.leader is each:
                other.leader, other.awaited = None, 0
        self.rows.close(each.row)
        each.row, each.held = -1, each.start.length

    def _set_aside(self, each: Progress) -> None:
        """A waiting generation gives up its memory. One that has begun goes to disk."""
        start, each.start = each.start, Resumption()
        if each.begun and start.length:
            checkpoints = each.checkpoints | {start.length: dict(start.checkpoint)}
            each.checkpoints = {}
            with if_memory_allows("a request starts again"):
                each.parked = self.library.park(start.cut_snapshots(), checkpoints)
                self._totals["parked"] += 1

    def _fail(self, each: Progress, error: Exception) -> None:
        self._check_device(error)
        each.generation.error = error
        self._end(each, "failed")

    def _check_device(self, cause: Exception) -> None:
        """After an illegal access or a failed assertion, every later call of CUDA fails too."""
        if is_out_of_memory(cause):
            traceback.clear_frames(cause.__traceback__)  # their variables hold what was taken
        try:
            synchronize(device := self.anatomy.device)
        except RuntimeError as error:
            raise DeviceError(f"{device} has failed: {error}") from error

    def _abandon(self, error: BaseException) -> None:
        """Fails every generation, without touching the device."""
        left = self._arrived + [each.generation for each in self._entered]
        self._arrived, self._entered = [], []
        for generation in left:
            generation.error = error
            self._report(generation, "failed", begun=False)

"""The requests in flight, and the engine that answers them."""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from .._run.engine import Engine
from .choice import ChoiceWriter, Delta
from .errors import ApiError, failed, stopped
from .orders import Order


class TokenCounts(NamedTuple):
    """Tokens. A prompt counts once, however many choices it has."""

    prompt: int
    reused: int  # of the prompt's
    new: int
    reasoning: int  # of the new ones


class Worker:
    """`rows` sequences run at once, and `max_queue` more requests may wait."""

    def __init__(
        self, engine: Engine, tokenizer: Any, rows: int, max_queue: int, log: Callable[[str], None]
    ) -> None:
        self.engine, self.tokenizer, self.log = engine, tokenizer, log
        self.rows, self.max_queue = rows, max_queue
        self.bookings: set[Booking] = set()  # being tokenised, waiting or running
        self.closed = False
        self._ended = threading.Event()

    def run(self) -> None:
        """Until another thread calls `close`."""
        try:
            self.engine.run_forever()
        finally:
            self.closed = True
            self._ended.set()

    def admit(self) -> "Booking":
        if len(self.bookings) >= self.rows + self.max_queue:
            message = f"the queue is full (--max-queue {self.max_queue}); try again later"
            raise ApiError(429, message, code="queue_full")
        self.bookings.add(booking := Booking(self))
        return booking

    def close(self) -> None:
        """Stops every booking, and waits until what they have read is kept."""
        self.closed = True
        self.engine.close()
        self._ended.wait()


class Booking:
    """A request's place in the queue, and its choices. Its methods run in the event loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._began = worker, time.perf_counter()
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[Delta | ApiError | None] = asyncio.Queue()
        self._ended = 0
        self._outcome = "the client left"
        self.choices: list[ChoiceWriter] = []

    def start(self, order: Order) -> None:
        """Only as many choices as can run are submitted, so other requests get their turn."""
        self.order, self._count = order, len(order.prompts) * (order.request.n or 1)
        for _ in range(self._worker.rows):
            self._submit_next()

    async def next_piece(self) -> Delta | None:
        """None follows the last one."""
        if isinstance(piece := await self._pieces.get(), ApiError):
            raise piece
        return piece

    def close(self) -> None:
        """Stops what still runs, and gives up the place in the queue."""
        if self not in self._worker.bookings:
            return
        self._worker.bookings.remove(self)
        for choice in self.choices:
            choice.generation.cancel()
        self._pieces.put_nowait(stopped())
        if self.choices:
            self._log()

    def usage(self) -> TokenCounts:
        n, choices = self.order.request.n or 1, self.choices
        reused = [choice.generation.reused for choice in choices]
        return TokenCounts(
            prompt=sum(len(each.tokens) for each in self.order.prompts),
            reused=sum(min(reused[i : i + n]) for i in range(0, len(reused), n)),
            new=sum(len(choice.answer.token_ids) for choice in choices),
            reasoning=sum(choice.reasoning_tokens for choice in choices),
        )

    def _submit_next(self) -> None:
        worker = self._worker
        if self in worker.bookings and len(self.choices) < self._count:
            self.choices.append(
                ChoiceWriter(worker.tokenizer, self.order, len(self.choices), self._send)
            )
            try:
                worker.engine.submit(self.choices[-1].generation)
            except RuntimeError:  # it has been closed
                self._end(stopped())

    def _send(self, piece: Delta) -> None:
        """The engine's thread calls this one."""
        self._loop.call_soon_threadsafe(self._receive, piece)

    def _receive(self, piece: Delta) -> None:
        choice = self.choices[piece.choice]
        if piece.field:
            self._pieces.put_nowait(piece)
        elif choice.finish_reason:
            self._pieces.put_nowait(piece)
            self._ended += 1
            if self._ended == self._count:
                self._end(None)
            else:
                self._submit_next()
        elif choice.error:
            if (error := failed(choice.error)).status == 500:
                traceback.print_exception(choice.error)
            self._end(error)
        else:
            self._end(stopped())

    def _end(self, error: ApiError | None) -> None:
        reasons = sorted({str(choice.finish_reason) for choice in self.choices})
        self._outcome = str(error or ", ".join(reasons))
        self._pieces.put_nowait(error)
        self.close()

    def _log(self) -> None:
        usage = self.usage()
        times = [choice.answer.times[0] for choice in self.choices if choice.answer.times]
        first = f", the first after {min(times) - self._began:.2f} s" if times else ""
        self._worker.log(
            f"{usage.prompt:,} prompt tokens ({usage.reused:,} reused), "
            f"{usage.new:,} new{first}; {self._outcome}"
        )

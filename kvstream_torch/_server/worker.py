"""The queue of requests, and the one thread that runs the model for them."""

import asyncio
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from .._text.answer import Answer, Ends
from .protocol import ApiError, Request
from .sampling import sampling_arguments


class Job:
    """One request's generation. The event loop reads it, while the model's thread writes."""

    def __init__(
        self, tokenizer: Any, request: Request, prompt: list[int], most: int, continues: bool
    ) -> None:
        self.request, self.prompt, self.most = request, prompt, most
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue()  # None ends them
        self.loop = asyncio.get_running_loop()
        self.answer = Answer(
            tokenizer, self.emit, Ends(strings=tuple(request.stops)), prompt if continues else ()
        )
        self.future: Future[None] = Future()
        self.reused = 0
        self.finish_reason: str | None = None  # None unless it ran to its end
        self.error = ApiError(503, "the request was stopped before its end")

    def emit(self, piece: str | None) -> None:
        self.loop.call_soon_threadsafe(self.pieces.put_nowait, piece)

    def cancel(self) -> None:
        self.answer.cancelled.set()
        self.future.cancel()  # leaves the queue, unless it has begun


class _CancelledError(Exception):
    pass


class Worker:
    def __init__(
        self, model: Any, tokenizer: Any, switch: Any, max_queue: int, log: Callable[[str], None]
    ) -> None:
        self.log = log
        self.model, self.tokenizer, self.switch, self.max_queue = (
            model,
            tokenizer,
            switch,
            max_queue,
        )
        self._closed = False
        self._thread = ThreadPoolExecutor(1, "kvstream")
        self._jobs: set[Job] = set()  # running or waiting
        self._arriving = 0  # requests that are being tokenised

    @contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place in the queue while a request is made into a job."""
        if len(self._jobs) + self._arriving > self.max_queue:
            message = f"the queue is full (--max-queue {self.max_queue}); try again later"
            raise ApiError(429, message, code="queue_full")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def submit(self, job: Job) -> None:
        def done(future: Future[None]) -> None:
            self._jobs.discard(job)
            job.emit(None)

        if self._closed:
            raise job.error
        self._jobs.add(job)
        job.future = self._thread.submit(self._run, job)
        job.future.add_done_callback(done)

    async def close(self) -> None:
        """Stops every job, and waits until what the running one has read is kept."""
        self._closed = True
        for job in list(self._jobs):
            job.cancel()
        await asyncio.to_thread(self._thread.shutdown)

    def _run(self, job: Job) -> None:
        began = time.perf_counter()
        try:
            self._generate(job)
        except _CancelledError:
            pass
        except (MemoryError, torch.OutOfMemoryError) as error:
            job.error = ApiError(503, f"out of memory: {error}", code="out_of_memory")
        except Exception as error:
            traceback.print_exc()
            job.error = ApiError(500, f"generation failed: {error}")
        times = job.answer.times
        first = f", the first after {times[0] - began:.2f} s" if times else ""
        self.log(
            f"{len(job.prompt):,} prompt tokens ({job.reused:,} reused), "
            f"{len(times):,} new{first}; {job.finish_reason or job.error}"
        )

    def _generate(self, job: Job) -> None:
        answer, config = job.answer, self.model.generation_config

        def on_chunk(read: int, total: int) -> None:
            job.reused = request.reused
            if answer.cancelled.is_set():
                raise _CancelledError

        if job.request.seed is None:
            torch.seed()  # or the last request's seed would decide this answer too
        else:
            torch.manual_seed(job.request.seed)
        arguments = sampling_arguments(job.request, config, len(job.prompt))
        with self.switch.request(on_chunk=on_chunk) as request:
            answer.generate(self.model, job.prompt, job.most, **arguments)
        if answer.ended:
            job.finish_reason = "stop"
        elif len(answer.token_ids) == job.most:
            job.finish_reason = "length"

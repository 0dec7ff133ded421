"""Work for the disk, on threads of its own, and how the engine follows it without waiting."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

from .._base.ram import is_out_of_memory

Result = TypeVar("Result")
# Work that stops whenever it must wait for a future, or has run out of memory.
Steps = Generator["Future[Any] | Exception", None, Result]
_Then = Callable[["Future[Any]"], object]


class Background:
    """Its threads end with their work, and are no daemons, so the process finishes it before exit.

    The work must not touch a GPU. What it refers to is let go of in `tend`, on the caller's thread,
    since freeing pinned RAM waits for the device, which would break a capture that is under way.
    """

    def __init__(self) -> None:
        self.wake: Callable[[], object] = lambda: None  # called when some work has ended
        self._started: dict[Future[Any], tuple[Callable[[], Any], _Then | None]] = {}
        self._line: deque[Future[Any]] = deque()  # its first is running
        self._line_lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._started)

    def start(self, work: Callable[[], Result], then: _Then | None = None) -> "Future[Result]":
        """Runs `work` at once. Once it has ended, `tend` calls `then`."""
        future: Future[Result] = Future()
        self._started[future] = work, then
        self._spawn(future, lambda: self._run(future))
        return future

    def queue(self, work: Callable[[], Result], then: _Then | None = None) -> "Future[Result]":
        """The same, but after all that was queued before."""
        future: Future[Result] = Future()
        self._started[future] = work, then
        with self._line_lock:
            if not self._line and not self._spawn(future, self._run_line):
                return future
            self._line.append(future)
        return future

    def flush(self) -> None:
        """Waits for what has been queued so far. Any thread may call it."""
        with self._line_lock:
            queued = list(self._line)
        wait(queued)

    def tend(self) -> None:
        for future in [future for future in self._started if future.done()]:
            _, then = self._started.pop(future)
            if then:
                then(future)

    def _spawn(self, future: "Future[Any]", target: Callable[[], None]) -> bool:
        try:
            threading.Thread(target=target, name="kvstream-disk", daemon=False).start()
        except RuntimeError as error:  # no memory for its stack, or Python is shutting down
            future.set_exception(OSError(f"no thread could be started: {error}"))
            self.wake()
            return False
        return True

    def _run_line(self) -> None:
        with self._line_lock:
            future = self._line[0] if self._line else None
        while future:
            self._run(future)
            with self._line_lock:
                self._line.popleft()
                future = self._line[0] if self._line else None

    def _run(self, future: "Future[Any]") -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(self._started[future][0]())
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                future.set_exception(error)
            self.wake()


class Pending(Generic[Result]):
    """Something that the caller's thread brings about in steps, and the disk's in between."""

    def __init__(self, begin: Callable[[], Steps[Result]]) -> None:
        self._begin = begin
        self._steps: Steps[Result] | None = None
        self._awaited: Future[Any] | None = None

    def poll(self) -> Result | None:
        """The result, once, or None until a wake. If it raises for lack of memory, it can be called
        again when there is more."""
        while self._awaited is None or self._awaited.done():
            steps, self._steps, self._awaited = self._steps or self._begin(), None, None
            try:
                step = next(steps)  # if this raises, the next poll begins anew
            except StopIteration as end:
                return end.value
            self._steps = steps
            if isinstance(step, Exception):
                raise step
            self._awaited = step
        return None

    def wait(self) -> Result:
        while (result := self.poll()) is None:
            assert self._awaited is not None
            wait([self._awaited])
        return result

    def cancel(self) -> None:
        self._steps = self._awaited = None


def result_of(future: "Future[Result]") -> Steps[Result]:
    yield future
    return future.result()


def with_memory(action: Callable[[], Result]) -> Steps[Result]:
    """Tries again at each poll, for as long as an allocation fails."""
    while True:
        try:
            return action()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # their variables hold what was taken
            yield error

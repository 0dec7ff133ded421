"""`enable`: one line after which a model's `generate` streams, and reads no text twice."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

from torch import Tensor

from .._base.files import StrPath
from .._base.options import parse_size
from .._base.ram import RamLimit
from .._hf.altered import warn_altered
from .._hf.cache import StreamingCache
from .._hf.identity import ModelState, unwrapped
from .._hf.seams import install_driving
from .._memory.cost import Job
from .._reuse.library import Library
from .._stream.stats import Stats
from ..kernels.notice import say
from .driver import Driver, GenerateRequest
from .enabled_generate import EnabledGenerate, prompt_shape, setting, with_a_cache
from .engines import Engines
from .keeping import if_memory_allows, keep_cache
from .opening import Size, choose_job, open_library

_OTHER_OPTIONS = "this cache has other options than enable was given; use the same"


@dataclass(frozen=True)
class ReuseStats(Stats):
    """The last request's cache, then totals since `enable`, then what is kept now."""

    requests: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0  # of those, the ones that were not read again
    ram_bytes: int = 0
    disk_bytes: int = 0


def enable(
    model: Any,
    *,
    context: Size = None,
    chunk: Size = None,
    ram: Size = None,
    reuse_ram: Size = None,
    reuse_device: Size = None,
    reuse_dir: StrPath | None = None,
    reuse_disk: Size = None,
    trust_hooks: bool = False,
    **options: Any,
) -> "Switch":
    """Makes `model.generate`, and so `pipeline`, stream its cache with these options, read `chunk`
    tokens of a prompt at a time, and resume from the longest prefix that has been read before.

    Sizes that are None are chosen from the memory at hand, so that `context` tokens fit. All
    sequences stay within `ram` bytes. Finished ones may take `reuse_ram` of those, `reuse_device`
    on a GPU, and `reuse_disk` in the folder `reuse_dir`; the least recently used go first.
    `trust_hooks` says that the model's hooks only watch. See docs/reuse.md.
    """
    model = unwrapped(model)
    if not hasattr(model, "generate"):
        raise ValueError(f"{type(model).__name__} cannot generate; use AutoModelForCausalLM")
    if isinstance(vars(model).get("generate"), EnabledGenerate) and model.generate.model is model:
        raise ValueError(
            "this model is already enabled; call model.generate.switch.disable() first"
        )
    StreamingCache(model, **options)  # refuses a model or an option now, and not in a request
    sizes: dict[str, Any] = {
        "chunk": chunk,
        "ram": ram,
        "reuse_ram": reuse_ram,
        "reuse_device": reuse_device,
    }
    sizes |= {"drafts": False}  # `generate` chooses the tokens
    job = choose_job(model, options, **sizes, rows=1, context=context)
    contents = StreamingCache(model, **asdict(job.options)).contents
    library = open_library(contents, job, reuse_dir, reuse_disk)
    say(job.summary)
    engines = partial(Engines, model, job, library, (options, sizes))
    return Switch(model, job, library, engines, trust_hooks)


class Switch:
    """What `enable` returns. It is also a context manager, which disables on leaving."""

    def __init__(
        self,
        model: Any,
        job: Job,
        library: Library,
        new_engines: Callable[[], Engines],
        trust_hooks: bool,
    ) -> None:
        self._model, self._library, self._new_engines = model, library, new_engines
        self._trust_hooks, self._ram_limit = trust_hooks, RamLimit(job.sizes.ram)
        self._lock = threading.RLock()  # requests take turns
        self._requests: dict[int, GenerateRequest] = {}  # of the threads that are in `request`
        self._idle: Engines | None = new_engines()  # more are made if `generate` calls itself
        self._idle.prepare(ModelState(model, trust_hooks))
        self._warned = False  # that the model is altered
        self._totals = ReuseStats()
        install_driving(model)
        self._generate = model.generate = EnabledGenerate(self, model, self._run)

    def stats(self) -> ReuseStats:
        library = self._library
        return replace(self._totals, ram_bytes=library.ram_bytes, disk_bytes=library.disk_bytes)

    def clear(self) -> None:
        """Forgets every prompt, in RAM and in `reuse_dir`."""
        with self._lock:
            self._library.clear()
            if self._idle:
                self._idle.release()

    def disable(self) -> None:
        """Gives the model its own `generate` back, and frees the memory. The folder stays."""
        with self._lock:
            self._generate.remove()
            self._idle = None
            self._library.close()
            self._ram_limit.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    @contextmanager
    def request(
        self,
        on_chunk: Callable[[int, int], object] | None = None,
        cache: StreamingCache | None = None,
    ) -> Iterator[GenerateRequest]:
        """Follows this thread's call of `generate` in the block, and gives `.reused` and `.cache`.

        `on_chunk(held, total)` is called after resuming and after each chunk of the prompt, and
        may raise to cancel. A given `cache` is reset, and used in place of a new one.
        """
        if cache is not None and not self._library.accepts(cache.contents.options):
            raise ValueError(_OTHER_OPTIONS)
        thread = threading.get_ident()
        outer = self._requests.get(thread)
        self._requests[thread] = GenerateRequest(on_chunk, cache, is_given=cache is not None)
        try:
            yield self._requests[thread]
        finally:
            del self._requests[thread]
            if outer:
                self._requests[thread] = outer

    def remember(self, cache: StreamingCache) -> None:
        """Keeps what a cache of this model holds, such as a loaded one, for later requests."""
        contents, ids = cache.contents, cache.tokens
        if not self._library.accepts(contents.options):
            raise ValueError(_OTHER_OPTIONS)
        if ids is None or len(ids) != 1 or any(layer.padded for layer in contents.streamed):
            raise ValueError("only a cache of one unpadded sequence of known tokens can be reused")
        with self._lock:
            state = ModelState(self._model, self._trust_hooks)
            contents.origin.check_is_at(state)
            keep_cache(self._library, contents, state, contents.traits.regime(ids.shape[1]))
        self._finish_writing()

    def _run(self, generate: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        try:
            with self._lock:
                engines, self._idle = self._idle or self._new_engines(), None
                try:
                    return self._answer(engines, generate, with_a_cache(self._model, kwargs))
                finally:
                    self._idle = engines
        finally:
            self._finish_writing()

    def _answer(
        self, engines: Engines, generate: Callable[..., Any], kwargs: dict[str, Any]
    ) -> Any:
        model, watched = self._model, self._requests.get(threading.get_ident())
        state, chunk = ModelState(model, self._trust_hooks), None
        if state.altered and not self._warned:
            self._warned = True
            warn_altered(state.altered)
        if (
            not state.altered
            and (asked := setting(model, kwargs, "prefill_chunk_size")) is not None
        ):
            chunk, kwargs["prefill_chunk_size"] = parse_size("prefill_chunk_size", asked), None
        engines.begin(state, chunk, wants_graphs=not setting(model, kwargs, "disable_compile"))

        request = watched or GenerateRequest()
        if request.cache is not None and request.is_given:
            request.cache.reset()
        else:
            request.cache = engines.new_cache()
        contents, is_seen = request.cache.contents, False
        request.prompt_tokens = request.reused = 0
        driver = Driver(request, engines, prompt_shape(kwargs))
        try:
            contents.driver = driver
            output = generate(**kwargs | {contents.traits.cache_keyword: request.cache})
            is_seen = bool(watched) or not isinstance(output, Tensor)
            return output
        finally:
            contents.driver = None
            self._count(request, driver.finish(fills=is_seen))
            if driver.regime is not None:
                with if_memory_allows("this prompt is not kept"):
                    keep_cache(self._library, contents, state, driver.regime)

    def _finish_writing(self) -> None:
        """Other threads' requests go on meanwhile."""
        self._library.flush()
        if self._lock.acquire(blocking=False):  # or else its holder will see to it
            try:
                self._library.tend()
            finally:
                self._lock.release()

    def _count(self, request: GenerateRequest, stats: Stats) -> None:
        self._totals = ReuseStats(
            **asdict(stats),
            requests=self._totals.requests + 1,
            prompt_tokens=self._totals.prompt_tokens + request.prompt_tokens,
            reused_tokens=self._totals.reused_tokens + request.reused,
        )

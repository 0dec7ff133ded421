"""`enable`: one line after which a model's `generate` streams, and reads no text twice."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from .._base.files import StrPath
from .._base.options import REUSE_DEVICE, Options, parse_size
from .._hf.cache import StreamingCache
from .._hf.feeding import default_chunk
from .._hf.identity import ModelState, unwrapped
from .._hf.seams import install_driving
from .._hf.step_graph import StepGraph
from .._reuse.library import Library
from .._stream.stats import Stats
from .driver import Driver, GenerateRequest
from .enabled_generate import EnabledGenerate, prompt_shape, setting, with_a_cache
from .libraries import open_library
from .reading import ScopedLibrary
from .rows import CacheRow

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
    reuse_ram: int | str = "4g",
    reuse_device: int | str = REUSE_DEVICE,
    reuse_dir: StrPath | None = None,
    reuse_disk: int | str = "32g",
    chunk: int | str | None = None,
    **options: Any,
) -> "Switch":
    """Makes `model.generate`, and so `pipeline`, use a StreamingCache with these options, prefill
    `chunk` tokens at a time, and resume from the longest prefix that has been read before.

    Finished prompts stay in RAM within `reuse_ram` bytes, of which `reuse_device` may be on a GPU,
    and in the folder `reuse_dir` within `reuse_disk`; the least recently used go first.
    See docs/reuse.md.
    """
    size = None if chunk is None else parse_size("chunk", chunk)
    model = unwrapped(model)
    if not hasattr(model, "generate"):
        raise ValueError(f"{type(model).__name__} cannot generate; use AutoModelForCausalLM")
    if isinstance(vars(model).get("generate"), EnabledGenerate) and model.generate.model is model:
        raise ValueError(
            "this model is already enabled; call model.generate.switch.disable() first"
        )
    # This refuses a model or an option now, and not in a request.
    trial = StreamingCache(model, **options).contents
    library = open_library(trial, reuse_ram, reuse_device, reuse_dir, reuse_disk)
    return Switch(model, trial.options, library, size)


class Switch:
    """What `enable` returns. It is also a context manager, which disables on leaving."""

    def __init__(self, model: Any, options: Options, library: Library, chunk: int | None) -> None:
        self._model, self._options, self._library, self._chunk = model, options, library, chunk
        self._lock = threading.RLock()  # requests take turns
        self._requests: dict[int, GenerateRequest] = {}  # of the threads that are in `request`
        self._graphs: list[StepGraph] = []  # idle. A second is made if `generate` calls itself
        self._totals = ReuseStats()
        install_driving(model)
        self._generate = model.generate = EnabledGenerate(self, model, self._run)

    def stats(self) -> ReuseStats:
        library = self._library
        return replace(self._totals, ram_bytes=library.ram_bytes, disk_bytes=library.disk_bytes)

    def clear(self) -> None:
        """Forgets every prompt, in RAM and in `reuse_dir`. The weights will be read anew too."""
        with self._lock:
            self._library.clear()
            self._graphs.clear()

    def disable(self) -> None:
        """Gives the model its own `generate` back, and frees the memory. The folder stays."""
        with self._lock:
            self._generate.remove()
            self._library.release()
            self._graphs.clear()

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
        if cache is not None and cache.contents.options != self._options:
            raise ValueError(_OTHER_OPTIONS)
        thread = threading.get_ident()
        outer, self._requests[thread] = self._requests.get(thread), GenerateRequest(on_chunk, cache)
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
            state, regime = ModelState(self._model), contents.traits.regime(ids.shape[1])
            if not contents.origin.is_at(state):
                raise ValueError("another model or adapter filled this cache; prefill it again")
            if scope := self._library.scope(state, regime):
                checkpoints: Any = {} if contents.needs_checkpoints else None
                ScopedLibrary(self._library, scope, regime).keep(
                    CacheRow(cache), ids[0].numpy(), checkpoints
                )

    def _run(self, generate: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        model, request = self._model, self._requests.get(threading.get_ident()) or GenerateRequest()
        kwargs = with_a_cache(model, kwargs)
        chunk = setting(model, kwargs, "prefill_chunk_size")
        if chunk is not None:
            chunk, kwargs["prefill_chunk_size"] = parse_size("prefill_chunk_size", chunk), None
        chunk = chunk or self._chunk or default_chunk(model.device)
        with self._lock, self._graph(not setting(model, kwargs, "disable_compile")) as graph:
            if request.cache is None:
                request.cache = StreamingCache(model, **asdict(self._options))
            else:
                request.cache.reset()
            request.prompt_tokens = request.reused = 0
            contents = request.cache.contents
            driver = Driver(request, self._library, graph, chunk, prompt_shape(kwargs))
            try:
                contents.driver = driver
                return generate(**kwargs | {contents.traits.cache_keyword: request.cache})
            finally:
                contents.driver = None
                driver.keep()
                self._count(request)

    @contextmanager
    def _graph(self, wanted: bool) -> Iterator[StepGraph | None]:
        graph = self._graphs.pop() if self._graphs else StepGraph(self._model)
        try:
            yield graph if wanted else None
        finally:
            graph.take_back()
            self._graphs = [graph]

    def _count(self, request: GenerateRequest) -> None:
        assert request.cache is not None
        self._totals = ReuseStats(
            **asdict(request.cache.stats()),
            requests=self._totals.requests + 1,
            prompt_tokens=self._totals.prompt_tokens + request.prompt_tokens,
            reused_tokens=self._totals.reused_tokens + request.reused,
        )

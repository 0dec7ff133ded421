"""`enable`: one line after which a model's `generate` streams, and reads no text twice."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from transformers import StoppingCriteriaList

from .._base.files import StrPath
from .._base.options import REUSE_DEVICE, Options, parse_size
from .._hf.cache import StreamingCache
from .._hf.chunking import why_not_in_chunks
from .._hf.feeding import cache_keyword, default_chunk
from .._hf.identity import ModelState, unwrapped
from .._hf.rotary import regime
from .._stream.stats import Stats
from .generate import Generate, prompt_length, setting, with_a_cache
from .library import Library
from .request import Reader, Request, check_reusable, keep_cache, needs_checkpoints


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

    Finished prompts stay in RAM within `reuse_ram` bytes, and in the folder `reuse_dir` within
    `reuse_disk`; the least recently used go first. See docs/reuse.md.
    """
    size = None if chunk is None else parse_size("chunk", chunk)
    model = unwrapped(model)
    if not hasattr(model, "generate"):
        raise ValueError(f"{type(model).__name__} cannot generate; use AutoModelForCausalLM")
    if isinstance(vars(model).get("generate"), Generate) and model.generate.model is model:
        raise ValueError(
            "this model is already enabled; call model.generate.switch.disable() first"
        )
    trial = StreamingCache(model, **options)  # refuses a model or an option now, not in a request
    library = Library(model, trial._options, reuse_ram, reuse_device, reuse_dir, reuse_disk)
    if reason := why_not_in_chunks(model):
        warnings.warn(f"every prompt will be read afresh and in one call: {reason}", stacklevel=2)
    elif library.keeps:
        check_reusable(trial)
    return Switch(model, trial._options, library, size)


class Switch:
    """What `enable` returns. It is also a context manager, which disables on leaving."""

    def __init__(self, model: Any, options: Options, library: Library, chunk: int | None) -> None:
        self._model, self._options, self._library, self._chunk = model, options, library, chunk
        self._splits = why_not_in_chunks(model) is None
        self._lock = threading.RLock()  # requests take turns
        self._asked = threading.local()
        self._totals = ReuseStats()
        self._generate = model.generate = Generate(self, model)

    def stats(self) -> ReuseStats:
        return replace(
            self._totals, ram_bytes=self._library.ram_bytes, disk_bytes=self._library.disk_bytes
        )

    def clear(self) -> None:
        """Forgets every prompt, in RAM and in `reuse_dir`. The weights will be read anew too."""
        with self._lock:
            self._library.clear()

    def disable(self) -> None:
        """Gives the model its own `generate` back, and frees the RAM. The folder stays."""
        with self._lock:
            self._generate.remove()
            self._library.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()

    @contextmanager
    def request(
        self,
        on_chunk: Callable[[int, int], object] | None = None,
        cache: StreamingCache | None = None,
    ) -> Iterator[Request]:
        """Follows this thread's call of `generate` in the block, and gives `.reused` and `.cache`.

        `on_chunk(held, total)` is called after resuming and after each chunk of the prompt, and
        may raise to cancel. A given `cache` is reset, and used in place of a new one.
        """
        if cache is not None:
            self._check_options(cache)
        outer, self._asked.request = getattr(self._asked, "request", None), Request(on_chunk, cache)
        try:
            yield self._asked.request
        finally:
            self._asked.request = outer

    def remember(self, cache: StreamingCache) -> None:
        """Keeps what a cache of this model holds, such as a loaded one, for later requests."""
        if not self._library.accepts(cache._options):
            self._check_options(cache)
        padded = any(stream._padded for stream in cache.streams.values())
        if cache.tokens is None or len(cache.tokens) != 1 or padded:
            raise ValueError("only a cache of one unpadded sequence of known tokens can be reused")
        with self._lock:
            stamp = ModelState(self._model)
            if not cache._origin.is_at(stamp):
                raise ValueError("another model or adapter filled this cache; prefill it again")
            if scope := self._library.scope(stamp, regime(self._model, cache.tokens.shape[1])):
                keep_cache(self._library, cache, scope, {} if needs_checkpoints(cache) else None)

    def _check_options(self, cache: StreamingCache) -> None:
        if cache._options != self._options:
            raise ValueError("this cache has other options than enable was given; use the same")

    def _run(self, generate: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        request = getattr(self._asked, "request", None) or Request()
        kwargs = with_a_cache(self._model, kwargs)
        chunk = setting(self._model, kwargs, "prefill_chunk_size")
        if chunk is not None:
            chunk, kwargs["prefill_chunk_size"] = parse_size("prefill_chunk_size", chunk), None
        chunk = (chunk or self._chunk or default_chunk(self._model.device)) if self._splits else 0
        with self._lock:
            if request.cache is None:
                request.cache = StreamingCache(self._model, **asdict(self._options))
            else:
                request.cache.reset()
            request.prompt_tokens = request.reused = 0
            reader = Reader(self._model, self._library, request, chunk, prompt_length(kwargs))
            criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), reader])
            kwargs |= {cache_keyword(self._model): request.cache, "stopping_criteria": criteria}
            try:
                with reader.watching():
                    return generate(**kwargs)
            finally:
                reader.keep()
                self._count(request)

    def _count(self, request: Request) -> None:
        assert request.cache is not None
        self._totals = ReuseStats(
            **asdict(request.cache.stats()),
            requests=self._totals.requests + 1,
            prompt_tokens=self._totals.prompt_tokens + request.prompt_tokens,
            reused_tokens=self._totals.reused_tokens + request.reused,
        )

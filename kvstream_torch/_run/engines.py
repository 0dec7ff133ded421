"""The engines behind `enable`. One serves call after call, for as long as its graphs hold."""

from dataclasses import asdict
from typing import Any

import torch

from .._hf.altered import why_altered
from .._hf.cache import StreamingCache
from .._hf.identity import ModelState
from .._hf.rows.anatomy import Anatomy
from .._memory.cost import Job
from .._reuse.library import Library
from .engine import Engine
from .opening import Size, choose_job

_LEAST_ROOM = 8192  # tokens, over all rows


class Engines:
    """`begin` opens each call of `generate`, and sets these for it."""

    state: ModelState
    chunk: int
    wants_graphs: bool

    def __init__(
        self, model: Any, job: Job, library: Library, given: tuple[dict[str, Any], dict[str, Size]]
    ) -> None:
        """`given` are the user's options and sizes."""
        self._model, self._job, self._library, self._given = model, job, library, given
        self._anatomy: tuple[object, Anatomy] | None = None
        self._kept: tuple[object, Engine, int] | None = None  # what it serves; it; its own chunk

    def prepare(self, state: ModelState) -> None:
        """Runs the trial passes now, and not in a request. An altered model gets none."""
        self.state = state
        if not state.altered:
            _ = self.anatomy

    def begin(self, state: ModelState, chunk: int | None, wants_graphs: bool) -> None:
        self.state, self.wants_graphs, self._asked_chunk = state, wants_graphs, chunk
        self.chunk = chunk or self._job.sizes.chunk

    @property
    def anatomy(self) -> Anatomy:
        model, kind = self._model, self._model.device.type
        casts = (
            kind != "meta" and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        )
        form = self.state.config, self.state.dtype, model.device, casts
        if self._anatomy is None or self._anatomy[0] != form:
            self._kept = None
            self._anatomy = form, Anatomy(self.new_cache().contents)
        return self._anatomy[1]

    def release(self) -> None:
        """Frees the graphs and their buffers."""
        self._kept = None

    def new_cache(self) -> StreamingCache:
        options = asdict(self._job.options)
        return StreamingCache(self._model, trust_hooks=self.state.trust_hooks, **options)

    def for_answers(self, rows: int, tokens: int) -> Engine:
        """It has room for twice as many tokens, so that a growing chat seldom captures anew."""
        watched = self.state.trust_hooks and why_altered(self._model)  # a graph calls no hook
        anatomy, use = self.anatomy, (rows, self.wants_graphs, watched)
        if not self._serves(use, tokens):
            self._kept = None  # first, so that its memory counts as free
            room = max(min(2 * tokens, self._job.sizes.context), tokens, _LEAST_ROOM // rows)
            engine = self._new(anatomy, rows, room, self.wants_graphs)
            self._kept = use, engine, engine.chunk
        assert self._kept is not None
        _, engine, chunk = self._kept
        engine.state, engine.chunk = self.state, self._asked_chunk or chunk
        engine.rows.source.zero_counters()
        return engine

    def for_prompts(self, rows: int, tokens: int) -> Engine:
        """The answers will run in a StreamingCache, which needs the kept engine's memory."""
        self._kept = None
        engine = self._new(self.anatomy, rows, tokens, graphs=False)
        engine.chunk = self._asked_chunk or engine.chunk
        return engine

    def _serves(self, use: object, tokens: int) -> bool:
        if self._kept is None:
            return False
        kept_for, engine, _ = self._kept
        return kept_for == use and tokens <= (engine.context or 0) and self.state.same(engine.state)

    def _new(self, anatomy: Anatomy, rows: int, tokens: int, graphs: bool) -> Engine:
        options, sizes = self._given
        try:
            job = choose_job(self._model, options, **sizes, rows=rows, batch=rows, context=tokens)
        except MemoryError:  # the answers may be shorter, and kept prompts can make way
            job = self._job
        anatomy = anatomy.with_options(job.options)
        shape = rows, tokens, job.sizes.chunk
        return Engine(anatomy, self.state, self._library, *shape, drafts=False, graphs=graphs)

"""Settings against one dense run, with as few long prefills as are sound."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from math import exp
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from .._base.options import Affects, Options
from .._hf.cache import StreamingCache
from .._hf.states import whole_state
from .._stream.stats import Stats
from ..kernels.layout import MAX_QUERIES
from .asking import ask
from .cells import decoded_cells
from .dense import DenseRun, divergence, set_states
from .feeding import Feeder
from .intervals import Interval, mean_interval, share_interval
from .kept import KeptRuns
from .progress import Progress, silent
from .recall import Recall, TaskScore, by_depth, outcomes, recall_of, task_score


@dataclass(frozen=True)
class Evaluation:
    """What a setting loses against dense attention. docs/measuring.md defines each figure."""

    kl: float
    top_agreement: float
    perplexity: float
    dense_perplexity: float
    perplexity_ratio: float
    noise_floor: float  # the KL that rounding alone gives in the model's dtype
    losses: dict[str, float]  # the KL of "prefill", "selection" and "format", each alone
    intervals: dict[str, Interval]  # 95%, by the name of each figure and loss above
    tasks: dict[str, TaskScore]
    cells: float | None  # the mean that a decoding query attended to
    stats: Stats
    recall: Recall | None  # over the items of every task
    by_depth: list[Recall | None]  # the same, for each quarter of the prompt


def compare(
    model: Any,
    dense: DenseRun,
    settings: Sequence[Options],
    split: bool = True,
    progress: Progress = silent,
    kept: KeptRuns | None = None,
) -> Iterator[Evaluation]:
    """One for each setting, as it is ready. Without `split`, `losses` is empty. Without `kept`, a
    prefill waits in a temporary folder for as long as it is needed."""
    with TemporaryDirectory(prefix="kvstream-") as folder:
        comparison = _Comparison(
            model, dense, kept or KeptRuns(folder, model, dense.prompt), progress
        )
        for index, options in enumerate(settings):
            prefill = _prefill_of(options)
            again = kept is not None or prefill in map(_prefill_of, settings[index + 1 :])
            yield comparison.measure(options, split, keep=split or again)
            if prefill and not again:
                comparison.path(prefill).unlink(missing_ok=True)


def _prefill_of(options: Options) -> Options | None:
    """Equal for settings that read a prompt alike. None where they read it densely."""
    if options.prefill == "dense" or not options.limit:
        return None
    unused = Affects.POOL | Affects.DECODING if options.prefill == "sparse" else Affects.POOL
    return replace(options, **{name: getattr(Options, name) for name in options.affecting(unused)})


class _Comparison:
    def __init__(self, model: Any, dense: DenseRun, kept: KeptRuns, progress: Progress) -> None:
        self.model, self.dense, self.kept, self.progress = model, dense, kept, progress
        self.stored_only: dict[tuple[str, str], Tensor] = {}  # by format and backend

    def measure(self, options: Options, split: bool, keep: bool) -> Evaluation:
        feeder = self._prefilled(options, keep)
        # In a call of up to MAX_QUERIES tokens, each selects as it would in decoding.
        answers = ask(feeder, self.dense.tasks, MAX_QUERIES, self.progress)
        scores = self._score(feeder, "decode", 1)  # the pool's counters need single tokens
        stats = feeder.cache.stats()
        cells = decoded_cells(feeder.cache.streams.values(), len(scores))
        del feeder
        losses = self._split(options, scores) if split else {}
        return _summary(self.dense, scores, losses, answers, cells, stats)

    def path(self, prefill: Options) -> Path:
        """Loading a saved prefill is how a filled cache gets other options."""
        return self.kept.path("prefill.safetensors", asdict(prefill))

    def _split(self, options: Options, scores: Tensor) -> dict[str, Tensor]:
        """Prefill and selection are each set against a run that loses by its format alone."""
        unselected = replace(options, budget=None)
        if (key := (options.format, options.backend)) not in self.stored_only:
            self.stored_only[key] = (
                self._score(self._from_dense(unselected), "format") if options.limit else scores
            )
        prefill_only = stored_only = self.stored_only[key]
        selection_only = scores if options.limit else stored_only
        if prefill := _prefill_of(options):
            prefill_only = self._score(self._load(prefill, unselected), "prefill")
            selection_only = self._score(self._from_dense(options), "selection")
        return {
            "prefill": divergence(stored_only, prefill_only),
            "selection": divergence(stored_only, selection_only),
            "format": divergence(self.dense.scores, stored_only),
        }

    def _score(self, feeder: Feeder, label: str, chunk: int = MAX_QUERIES) -> Tensor:
        return feeder.score(self.dense.scored[:-1], chunk, label, self.progress)

    def _prefilled(self, options: Options, keep: bool) -> Feeder:
        prefill = _prefill_of(options)
        if prefill is None:
            return self._from_dense(options)
        if self.path(prefill).exists():
            return self._load(prefill, options)
        feeder = Feeder(self.model, StreamingCache(self.model, **asdict(options)))
        feeder.read(self.dense.prompt, None, f"{options.prefill} prefill", self.progress)
        if keep:
            feeder.cache.save(self.path(prefill))
        return feeder

    def _load(self, prefill: Options, options: Options) -> Feeder:
        # An altered model's runs are never kept, so this same call has saved it.
        path, given = self.path(prefill), asdict(options)
        cache = StreamingCache.load(path, self.model, trust_hooks=True, **given)
        return Feeder(self.model, cache)

    def _from_dense(self, options: Options) -> Feeder:
        return Feeder(self.model, streamed_copy(self.model, self.dense.cache, options))


def streamed_copy(model: Any, dense: Any, options: Options) -> StreamingCache:
    """What a dense prefill in one call would leave, since that call reads no stored page."""
    cache = StreamingCache(model, **asdict(options))
    set_states(cache, list(map(whole_state, dense.layers)), int(dense.get_seq_length()), model)
    for index in cache.streams:
        if (layer := dense.layers[index]).keys is not None:
            cache.layers[index].append(layer.keys, layer.values, None)
    return cache


def check_settings(model: Any, settings: Sequence[Options]) -> None:
    """Refuses before the dense prefill what the caches would refuse after it."""
    with warnings.catch_warnings(action="ignore"):  # the real caches give them
        for options in settings:
            StreamingCache(model, **asdict(options))


def _summary(
    dense: DenseRun,
    scores: Tensor,
    losses: dict[str, Tensor],
    answers: dict[str, Tensor],
    cells: float | None,
    stats: Stats,
) -> Evaluation:
    targets = torch.tensor(dense.scored[1:])[:, None]
    surprise, dense_surprise = (-side.gather(1, targets)[:, 0] for side in (scores, dense.scores))
    divergences = {"kl": divergence(dense.scores, scores), "noise_floor": dense.noise} | losses
    logarithms = {
        "perplexity": surprise,
        "dense_perplexity": dense_surprise,
        "perplexity_ratio": surprise - dense_surprise,
    }
    figures = {name: float(values.mean()) for name, values in divergences.items()}
    intervals = {name: mean_interval(values) for name, values in divergences.items()}
    for name, values in logarithms.items():
        low, high = mean_interval(values)
        figures[name], intervals[name] = exp(values.mean()), (exp(low), exp(high))
    agreed = int((scores.argmax(-1) == dense.scores.argmax(-1)).sum())
    asked = {
        name: outcomes(items, answers[name], dense.answers[name])
        for name, items in dense.tasks.items()
    }
    every = [outcome for some in asked.values() for outcome in some]
    return Evaluation(
        losses={name: figures.pop(name) for name in losses},
        top_agreement=agreed / len(scores),
        intervals=intervals | {"top_agreement": share_interval(agreed, len(scores))},
        tasks={name: task_score(some) for name, some in asked.items()},
        recall=recall_of(every) if every else None,
        by_depth=by_depth(every),
        cells=cells,
        stats=stats,
        **figures,
    )

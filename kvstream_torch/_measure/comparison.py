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

from .._base.options import Options
from .._hf.cache import StreamingCache
from .._hf.layers import widened
from .._hf.saved import layer_devices
from .._hf.states import set_state, whole_state
from .._stream.stats import Stats
from ..kernels.layout import MAX_QUERIES
from .asking import ask, guess_in_turn
from .cells import decoded_cells
from .dense import DenseRun, divergence
from .feeding import Feeder
from .intervals import Interval, mean_interval, share_interval
from .progress import Progress, silent

_POOL_OPTIONS = ("resident", "evict", "half_life")
_DECODING_OPTIONS = ("stickiness", "scan")


@dataclass(frozen=True)
class TaskScore:
    answered: list[bool]  # each item, through the cache
    dense_answered: list[bool]
    score: float  # 0 to 1
    dense_score: float
    interval: Interval
    dense_interval: Interval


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


def compare(
    model: Any,
    dense: DenseRun,
    settings: Sequence[Options],
    split: bool = True,
    progress: Progress = silent,
) -> Iterator[Evaluation]:
    """One for each setting, as it is ready. Without `split`, `losses` is empty."""
    with TemporaryDirectory(prefix="kvstream-") as folder:
        comparison = _Comparison(model, dense, Path(folder), progress)
        for index, options in enumerate(settings):
            later = {_prefill_of(other) for other in settings[index + 1 :]}
            yield comparison.measure(options, split, keep=split or _prefill_of(options) in later)
            comparison.drop_prefills_but(later)


def _prefill_of(options: Options) -> Options | None:
    """Equal for settings that read a prompt alike. None where they read it densely."""
    if options.prefill == "dense" or not options.limit:
        return None
    unused = _POOL_OPTIONS + (_DECODING_OPTIONS if options.prefill == "sparse" else ())
    return replace(options, **{name: getattr(Options, name) for name in unused})


class _Comparison:
    def __init__(self, model: Any, dense: DenseRun, folder: Path, progress: Progress) -> None:
        self.model, self.dense, self.folder, self.progress = model, dense, folder, progress
        self.saved: dict[Options, Path] = {}  # loading is how a filled cache gets other options
        self.stored_only: dict[tuple[str, str], Tensor] = {}  # by format and backend

    def measure(self, options: Options, split: bool, keep: bool) -> Evaluation:
        feeder = self._prefilled(options, keep)
        answered = ask(feeder, self.dense.tasks, guess_in_turn, self.progress)
        scores = self._score(feeder, "decode", 1)  # the pool's counters need single tokens
        stats = feeder.cache.stats()
        cells = decoded_cells(feeder.cache.streams.values(), len(scores))
        del feeder
        losses = self._split(options, scores) if split else {}
        return _summary(self.dense, scores, losses, answered, cells, stats)

    def drop_prefills_but(self, wanted: set[Options | None]) -> None:
        for prefill in self.saved.keys() - wanted:
            self.saved.pop(prefill).unlink()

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
        if prefill in self.saved:
            return self._load(prefill, options)
        feeder = Feeder(self.model, StreamingCache(self.model, **asdict(options)))
        feeder.read(self.dense.prompt, None, f"{options.prefill} prefill", self.progress)
        if keep:
            self.saved[prefill] = self.folder / f"{id(prefill)}.safetensors"
            feeder.cache.save(self.saved[prefill])
        return feeder

    def _load(self, prefill: Options, options: Options) -> Feeder:
        cache = StreamingCache.load(self.saved[prefill], self.model, **asdict(options))
        return Feeder(self.model, cache)

    def _from_dense(self, options: Options) -> Feeder:
        """What a dense prefill in one call would leave, since that call reads no stored page."""
        cache = StreamingCache(self.model, **asdict(options))
        streams, devices = cache.streams, layer_devices(self.model)
        for index, (layer, own) in enumerate(
            zip(self.dense.cache.layers, cache.layers, strict=True)
        ):
            device = devices.get(index, self.model.device)
            set_state(own, whole_state(layer), len(self.dense.prompt), device)
            if index in streams and layer.keys is not None:
                streams[index]._adopt_shape(layer.keys.shape[1], layer.keys.shape[3])
                streams[index].append(layer.keys, widened(layer.values, layer.keys))
        return Feeder(self.model, cache)


def check_settings(model: Any, settings: Sequence[Options]) -> None:
    """Refuses before the dense prefill what the caches would refuse after it."""
    with warnings.catch_warnings(action="ignore"):  # the real caches give them
        for options in settings:
            StreamingCache(model, **asdict(options))


def _summary(
    dense: DenseRun,
    scores: Tensor,
    losses: dict[str, Tensor],
    answered: dict[str, list[bool]],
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
    return Evaluation(
        losses={name: figures.pop(name) for name in losses},
        top_agreement=agreed / len(scores),
        intervals=intervals | {"top_agreement": share_interval(agreed, len(scores))},
        tasks={name: _task_score(items, dense.answered[name]) for name, items in answered.items()},
        cells=cells,
        stats=stats,
        **figures,
    )


def _task_score(answered: list[bool], dense_answered: list[bool]) -> TaskScore:
    hits, dense_hits, count = sum(answered), sum(dense_answered), len(answered)
    intervals = share_interval(hits, count), share_interval(dense_hits, count)
    return TaskScore(answered, dense_answered, hits / count, dense_hits / count, *intervals)

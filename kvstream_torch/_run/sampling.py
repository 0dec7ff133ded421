"""Choosing one sequence's next token from the model's logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, Self

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from .._base.tensors import on_device, sent

_GREEDY_BELOW = 1e-5  # a lower temperature picks the top token too, until the logits overflow


@dataclass(frozen=True)
class Sampling:
    """The defaults change nothing. `checkpoint` is a generation config, for its rarer rules."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt's tokens too
    presence_penalty: float = 0.0  # these two count only the answer's
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    checkpoint: Any = None

    @classmethod
    def of(cls, generation_config: Any, **given: Any) -> Self:
        """A setting that is absent or None comes from the generation config, if that has it."""
        settings = {each.name: getattr(generation_config, each.name, None) for each in fields(cls)}
        return cls(**_present(settings) | _present(given) | {"checkpoint": generation_config})


class Constraint(Protocol):
    def ahead(self, draft: Sequence[int]) -> list[Tensor]:
        """bool [the tokenizer's vocabulary] in RAM: the tokens that may come next, and then those
        after each leading token of the draft that is permitted."""

    def accept(self, token: int) -> None: ...


class Sampler:
    """It has a generator of its own, so other sequences do not change what it draws. With the
    same seed it draws what transformers' `generate` does. `seed` None is a random one.

    It chooses after each token of a draft as if the draft held so far. The engine takes those
    choices until one differs from the draft, so drafts change neither the distribution nor what a
    seed gives. Nothing here waits for the device.
    """

    def __init__(
        self,
        settings: Sampling,
        prompt: Sequence[int],
        seed: int | torch.Generator | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self._settings, self._prompt, self._seed = settings, prompt, seed
        self._constraint = constraint
        self._answer: list[int] = []
        self._noise: list[Tensor] = []  # drawn for the next positions, and not yet used up
        self._counts: Tensor | None = None  # [vocabulary]: each token's uses in the answer

    def choose(self, logits: Tensor, draft: Sequence[int] = ()) -> Tensor:
        """`logits` is [1 + len(draft), vocabulary], and is left as it is. Returns a token for each
        line that the constraint lets the draft reach, or -1 where no logit is finite."""
        if self._counts is None:
            self._prepare(logits[0])
        masks = self._constraint.ahead(draft) if self._constraint else []
        draft = draft[: len(masks) - 1] if masks else draft
        scores = self._adjusted(logits[: 1 + len(draft)].float(), draft)
        if masks:
            allowed = pad(torch.stack(masks), (0, scores.shape[1] - len(masks[0])))
            scores = scores.where(sent(allowed, scores.device), -math.inf)
        if self._settings.temperature >= _GREEDY_BELOW:
            while len(self._noise) < len(scores):
                self._noise.append(torch.empty_like(scores[0]).exponential_(generator=self._random))
            # As torch.multinomial draws, whose check for NaN would end a GPU's whole process.
            scores = self._narrowed(scores).softmax(1) / torch.stack(self._noise[: len(scores)])
        best, tokens = scores.max(1)
        return tokens.where(best.isfinite(), -1)

    def accept(self, token: int) -> None:
        if token < 0:
            raise FloatingPointError("no token has a finite logit; try another dtype")
        if self._constraint:
            self._constraint.accept(token)
        if self._penalises and self._counts is not None:
            self._counts[token].add_(1)
        self._answer.append(token)
        del self._noise[:1]

    def _prepare(self, like: Tensor) -> None:
        settings, seed, device = self._settings, self._seed, like.device
        self._random = seed if isinstance(seed, torch.Generator) else torch.Generator(device)
        if seed is None:
            self._random.seed()
        elif isinstance(seed, int):
            self._random.manual_seed(seed)
        self._biases, self._bans = _rules(settings, len(self._prompt))
        self._filters = _filters(settings, device)
        repeats = settings.repetition_penalty != 1
        self._penalises = bool(repeats or settings.presence_penalty or settings.frequency_penalty)
        if repeats or self._biases or self._bans:
            self._prompt_ids = torch.tensor(self._prompt, dtype=torch.int64, device="cpu")
        if repeats:
            used = torch.zeros(len(like), dtype=torch.bool, device="cpu")
            self._in_prompt = sent(used.index_fill_(0, self._prompt_ids, True), device)
        if settings.logit_bias:
            self._biased = on_device(list(settings.logit_bias), device, torch.int64)
            self._bias = on_device(list(settings.logit_bias.values()), device, torch.float32)
        self._counts = torch.zeros_like(like, dtype=torch.float32)

    def _adjusted(self, scores: Tensor, draft: Sequence[int]) -> Tensor:
        """In transformers' order."""
        settings = self._settings
        scores = self._ruled(scores, self._biases, draft)
        if self._penalises and self._counts is not None:
            counts = self._counts.repeat(len(scores), 1)
            for line, token in enumerate(draft, 1):
                counts[line:, token].add_(1)
            if (penalty := settings.repetition_penalty) != 1:
                lowered = torch.where(scores < 0, scores * penalty, scores / penalty)
                scores = lowered.where(self._in_prompt | (counts > 0), scores)
            scores = scores - settings.frequency_penalty * counts
            scores -= settings.presence_penalty * (counts > 0)
        scores = self._ruled(scores, self._bans, draft)
        if settings.logit_bias:
            scores = scores.index_add(1, self._biased, self._bias.expand(len(scores), -1))
        return scores

    def _ruled(self, scores: Tensor, rules: list[Any], draft: Sequence[int]) -> Tensor:
        """These rules read the ids on the host. They only add, so they can run there on zeros."""
        if not rules:
            return scores
        later = self._prompt_ids.new_tensor([*self._answer, *draft])
        ids, lines = torch.cat([self._prompt_ids, later])[None], []
        for length in range(ids.shape[1] - len(draft), ids.shape[1] + 1):
            line = torch.zeros(1, scores.shape[1], device="cpu")
            for rule in rules:
                line = rule(ids[:, :length], line)
            lines.append(line)
        return scores + sent(torch.cat(lines), scores.device)

    def _narrowed(self, scores: Tensor) -> Tensor:
        scores = scores / self._settings.temperature
        for narrow in self._filters:
            scores = narrow(None, scores)
        return scores


class _Nucleus:
    """Top-p for a CPU, where sorting the whole vocabulary takes longer than a small model."""

    def __init__(self, top_p: float) -> None:
        self.top_p = top_p

    def __call__(self, ids: None, scores: Tensor) -> Tensor:
        narrowed = torch.full_like(scores, -math.inf)
        for line, chances in enumerate(scores.softmax(1)):
            # The tokens below this hold less than 1 - top_p together, so none of them is kept.
            candidates = (chances >= (1 - self.top_p) / (2 * len(chances))).nonzero()[:, 0]
            ranked, order = chances[candidates].sort(descending=True)
            kept = candidates[order[: 1 + int((ranked.cumsum(0) < self.top_p).sum())]]
            narrowed[line, kept] = scores[line, kept]
        return narrowed


def _rules(settings: Sampling, prompt_length: int) -> tuple[list[Any], list[Any]]:
    """A checkpoint's rules on the tokens so far: those before the penalties, and those after."""
    config = settings.checkpoint or transformers.GenerationConfig()
    biases, bans = [], []
    if config.sequence_bias:
        biases.append(transformers.SequenceBiasLogitsProcessor(config.sequence_bias))
    if config.no_repeat_ngram_size:
        bans.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    ends = config.eos_token_id
    if config.bad_words_ids:
        bans.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, ends))
    least = prompt_length + config.min_new_tokens if config.min_new_tokens else config.min_length
    if least and ends is not None:
        bans.append(transformers.MinLengthLogitsProcessor(least, ends))
    if config.suppress_tokens:
        bans.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens))
    if first := config.begin_suppress_tokens:
        bans.append(transformers.SuppressTokensAtBeginLogitsProcessor(first, prompt_length))
    return biases, bans


def _filters(settings: Sampling, device: torch.device) -> list[Any]:
    """What drops unlikely tokens before a draw, in transformers' order."""
    config, filters = settings.checkpoint or transformers.GenerationConfig(), []
    if settings.top_k > 0:
        filters.append(transformers.TopKLogitsWarper(settings.top_k))
    if settings.top_p < 1:
        nucleus = _Nucleus if device.type == "cpu" else transformers.TopPLogitsWarper
        filters.append(nucleus(settings.top_p))
    if settings.min_p:
        filters.append(transformers.MinPLogitsWarper(settings.min_p))
    if 0 < (config.typical_p or 1) < 1:
        filters.append(transformers.TypicalLogitsWarper(config.typical_p))
    if config.epsilon_cutoff:
        filters.append(transformers.EpsilonLogitsWarper(config.epsilon_cutoff))
    if config.eta_cutoff:
        filters.append(transformers.EtaLogitsWarper(config.eta_cutoff, device=device))
    return filters


def _present(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}

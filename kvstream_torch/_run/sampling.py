"""Choosing one sequence's next token from the model's logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, Self

import torch
import transformers
from torch import Tensor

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
    def allowed(self) -> Tensor:
        """bool [the tokenizer's vocabulary]: the tokens that may come next."""

    def accept(self, token: int) -> None: ...


class Sampler:
    """It has a generator of its own, so other sequences do not change what it draws. With the
    same seed it draws what transformers' `generate` does. `seed` None is a random one."""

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

    def choose(self, logits: Tensor) -> int:
        """`logits` is [vocabulary], and is left as it is."""
        if not self._answer:
            self._prepare(logits.device)
        scores = self._adjusted(logits.float())
        if self._constraint:
            allowed = self._constraint.allowed().to(scores.device)
            allowed = torch.nn.functional.pad(allowed, (0, len(scores) - len(allowed)))
            scores = scores.where(allowed, -math.inf)
        if self._settings.temperature >= _GREEDY_BELOW:
            chances = self._narrowed(scores).softmax(0)
            # As torch.multinomial draws, whose check for NaN would end a GPU's whole process.
            scores = chances / torch.empty_like(chances).exponential_(generator=self._generator)
        best, place = scores.max(0)
        if (token := int(place.where(best.isfinite(), -1))) < 0:
            raise FloatingPointError("no token has a finite logit; try another dtype")
        if self._constraint:
            self._constraint.accept(token)
        self._answer.append(token)
        return token

    def _prepare(self, device: torch.device) -> None:
        settings, seed = self._settings, self._seed
        self._generator = seed if isinstance(seed, torch.Generator) else torch.Generator(device)
        if seed is None:
            self._generator.seed()
        elif isinstance(seed, int):
            self._generator.manual_seed(seed)
        self._rules = _rules(settings, len(self._prompt), device)
        self._filters = _filters(settings, device)
        seen = self._prompt if self._rules else []
        self._seen = torch.tensor(seen, dtype=torch.int64, device=device)
        self._biased = torch.tensor(list(settings.logit_bias), dtype=torch.int64, device=device)
        self._bias = torch.tensor(list(map(float, settings.logit_bias.values())), device=device)

    def _adjusted(self, scores: Tensor) -> Tensor:
        settings = self._settings
        penalised = settings.presence_penalty or settings.frequency_penalty
        if self._rules or penalised:
            self._seen = torch.cat([self._seen, self._seen.new_tensor(self._answer[-1:])])
        for rule in self._rules:
            scores = rule(self._seen[None], scores[None])[0]
        if penalised and self._answer:
            counts = self._seen[-len(self._answer) :].bincount(minlength=len(scores))
            scores = scores - settings.frequency_penalty * counts
            scores -= settings.presence_penalty * (counts > 0)
        return scores.index_add(0, self._biased, self._bias) if settings.logit_bias else scores

    def _narrowed(self, scores: Tensor) -> Tensor:
        scores = scores / self._settings.temperature
        for narrow in self._filters:
            scores = narrow(None, scores[None])[0]
        return scores


class _Nucleus:
    """transformers' top-p sorts the whole vocabulary, which takes longer than a small model."""

    def __init__(self, top_p: float) -> None:
        self.top_p = top_p

    def __call__(self, ids: None, scores: Tensor) -> Tensor:
        chances = scores[0].softmax(0)
        # The tokens below this hold less than 1 - top_p together, so none of them is kept.
        candidates = (chances >= (1 - self.top_p) / (2 * len(chances))).nonzero()[:, 0]
        ranked, order = chances[candidates].sort(descending=True)
        kept = candidates[order[: 1 + int((ranked.cumsum(0) < self.top_p).sum())]]
        return torch.full_like(scores, -math.inf).index_copy_(1, kept, scores[:, kept])


def _rules(settings: Sampling, prompt_length: int, device: torch.device) -> list[Any]:
    """What depends on the tokens so far, in transformers' order."""
    config, rules = settings.checkpoint or transformers.GenerationConfig(), []
    if config.sequence_bias:
        rules.append(transformers.SequenceBiasLogitsProcessor(config.sequence_bias))
    if (penalty := float(settings.repetition_penalty)) != 1:
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))
    if config.no_repeat_ngram_size:
        rules.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    ends = config.eos_token_id
    if config.bad_words_ids:
        rules.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, ends))
    least = prompt_length + config.min_new_tokens if config.min_new_tokens else config.min_length
    if least and ends is not None:
        rules.append(transformers.MinLengthLogitsProcessor(least, ends, device))
    if config.suppress_tokens:
        rules.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
    if first := config.begin_suppress_tokens:
        rule = transformers.SuppressTokensAtBeginLogitsProcessor(first, prompt_length, device)
        rules.append(rule)
    return rules


def _filters(settings: Sampling, device: torch.device) -> list[Any]:
    """What drops unlikely tokens before a draw, in transformers' order."""
    config, filters = settings.checkpoint or transformers.GenerationConfig(), []
    if settings.top_k > 0:
        filters.append(transformers.TopKLogitsWarper(settings.top_k))
    if settings.top_p < 1:
        filters.append(_Nucleus(settings.top_p))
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

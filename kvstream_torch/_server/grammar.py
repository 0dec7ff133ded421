"""Constrained decoding: writing a grammar in llguidance's Lark, and masking tokens by it."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from .schema import Schema

_MAX_CHARACTERS = 2**23
_ANY = "/(?s:.*)/"
_JSON_SPACE = r"[ \n\t]{1,40}"  # unbounded, a model can write it until the context is full
SPACE = r"/[ \n]{1,4}/?"


class Lark:
    """Collects rules. Its methods return expressions, which spaces join into a sequence.

    `marks` gives the token of each marker that has one. Other markers are matched as text.
    """

    def __init__(self, marks: Mapping[str, int]) -> None:
        self.marks = marks
        self.named: dict[Any, str] = {}  # for callers whose rules refer to themselves
        self._rules: list[str] = []
        self._names = self._characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise ValueError("the schemas are too large to enforce; send fewer or smaller ones")

    def rule(self, body: str, options: str = "") -> str:
        self.define((name := self.name()) + options, body)
        return name

    def either(self, options: Iterable[str]) -> str:
        if not (body := " | ".join(option.strip() or '""' for option in options)):
            raise ValueError("a schema allows no value at all; correct it")
        return self.rule(body)

    def literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""

    def marked(self, text: str) -> str:
        """A literal in which each marker is its token."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.marks)) or '(?!)'})", text)
        marks = self.marks
        return " ".join(f"<[{marks[p]}]>" if p in marks else self.literal(p) for p in pieces if p)

    def until(self, end: str) -> str:
        """Any text, and then `end`."""
        if end in self.marks:
            return f"{self.rule(_ANY)} {self.marked(end)}"
        return self.rule(f"{_ANY} {self.literal(end)}", "[lazy]")

    def text(self, without: str = "") -> str:
        """Any text that does not hold the marker `without`."""
        if not without or without in self.marks:  # no pattern matches a marker's token
            return self.rule(_ANY)
        return self.rule(self._terminal(f"{_ANY} & ~({_ANY} {self.literal(without)} {_ANY})"))

    def json(self, schema: Schema, part: Any = None) -> str:
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": not schema.strict}
        whole = schema.standalone(schema.root if part is None else part) | {"x-guidance": options}
        return self.rule(f"%json {json.dumps(whole)}")

    def _terminal(self, body: str) -> str:
        self.define(name := self.name().upper(), body)
        return name


class Matcher:
    """One answer's place in a grammar. It is the sampler's `Constraint`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @classmethod
    def compile(cls, vocabulary: LLTokenizer, grammar: str) -> "Matcher":
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
            raise ValueError(f"the schema cannot be enforced: {cause[:500]}; simplify it")
        return cls(matcher)

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    @property
    def finished(self) -> bool:
        """Whether nothing may follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> Tensor:
        mask = bytearray(self._matcher.compute_logit_bias())
        self._check()
        return torch.frombuffer(mask, dtype=torch.uint8).bool()

    def ahead(self, draft: Sequence[int]) -> list[Tensor]:
        """bool [vocabulary]: the tokens that may come next, and then those that may follow each
        leading token of `draft` that is permitted. The matcher stays where it is."""
        masks = [self.allowed()]
        for token in draft:
            if token >= len(masks[-1]) or not masks[-1][token] or self.finished:
                break
            self.accept(token)
            masks.append(self.allowed())
        self._matcher.rollback(len(masks) - 1)
        self._check()
        return masks

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RuntimeError(f"the schema could not be followed: {cause[:500]}")


def read_vocabulary(tokenizer: Any, ends: Collection[int], marks: Collection[int]) -> LLTokenizer:
    """The bytes of every token. It takes about a second."""
    try:
        description = json.loads(tokenizer.backend_tokenizer.to_str())
        for token in description["added_tokens"]:
            token["special"] |= token["id"] in marks  # so that no pattern matches it
        description |= {"padding": None, "truncation": None}
        return LLTokenizer(json.dumps(description), eos_token=sorted(ends) or None)
    except (AttributeError, ValueError) as error:
        raise ValueError(
            f"llguidance cannot read this model's tokenizer ({error}), so schemas, forced tools "
            "and logprobs are not available; leave them out"
        ) from None

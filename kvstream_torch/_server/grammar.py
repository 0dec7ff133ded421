"""Constrained decoding: writing a grammar in llguidance's Lark, and masking tokens by it."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from .errors import ApiError
from .schema import Schema, check_size, with_parts, without_remarks

_MAX_CHARACTERS = 2**23
_TOO_LARGE = "the schemas are too large to enforce; send fewer or smaller ones"
# llguidance's limits on one step would end an answer midway. Ours bound the grammar beforehand.
_LIMITS = LLParserLimits(
    max_items_in_row=2**30,
    step_max_items=2**30,
    step_lexer_fuel=2**24,
    initial_lexer_fuel=2**25,
    max_lexer_states=2**20,
    max_grammar_size=2**20,
    verbose_errors=False,
)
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
        self._defined: dict[tuple[str, str], str] = {}  # the name of each body and its options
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
            raise ValueError(_TOO_LARGE)

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._defined:
            self._defined[body, options] = name = self.name()
            self.define(name + options, body)
        return self._defined[body, options]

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
        whole = schema.standalone(schema.root if part is None else part)
        return self.rule(_json_rule(whole, schema.strict))

    def _terminal(self, body: str) -> str:
        self.define(name := self.name().upper(), body)
        return name


class Matcher:
    """One answer's place in a grammar. It is the sampler's `Constraint`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @classmethod
    def compile(cls, vocabulary: LLTokenizer, grammar: str) -> "Matcher":
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return cls(matcher)

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    @property
    def finished(self) -> bool:
        """Whether nothing may follow."""
        return self._matcher.is_stopped()

    def ahead(self, draft: Sequence[int]) -> list[Tensor]:
        """bool [vocabulary]: the tokens that may come next, and then those that may follow each
        leading token of `draft` that is permitted. The matcher stays where it is."""
        masks = [self._allowed()]
        for token in draft:
            if token >= len(masks[-1]) or not masks[-1][token] or self.finished:
                break
            self.accept(token)
            masks.append(self._allowed())
        self._matcher.rollback(len(masks) - 1)
        self._check()
        return masks

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _allowed(self) -> Tensor:
        mask = bytearray(self._matcher.compute_logit_bias())
        self._check()
        return torch.frombuffer(mask, dtype=torch.uint8).bool()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise ApiError(400, f"the schema could not be followed: {cause[:500]}; simplify it")


def enforceable(schema: Schema) -> Schema:
    """The schema for a grammar. One that is not strict loses the keywords that llguidance cannot
    enforce, such as a pattern that looks ahead."""

    def is_usable(keyword: str, value: Any) -> bool:
        if keyword == "$ref":
            return schema.resolve(value) is not None
        own = without_remarks({keyword: value})
        return not fault_of(_json_rule(with_parts(own, lambda part: {}), strict=False))

    def usable(part: Any) -> Any:
        if not isinstance(part, dict):
            return part if isinstance(part, bool) else {}
        kept = {keyword: value for keyword, value in part.items() if is_usable(keyword, value)}
        if "patternProperties" in part.keys() - kept.keys():
            kept.pop("additionalProperties", None)  # or it would forbid what the patterns allowed
        return with_parts(kept, usable)

    check_size(schema.root)
    fault_of = cache(_fault)  # each check takes half a millisecond
    fault = fault_of(_json_rule(schema.root, schema.strict))
    if fault and schema.strict:
        raise _refusal(fault)
    return Schema(usable(schema.root) if fault else schema.root, schema.strict, enforced=True)


def _json_rule(whole: dict[str, Any], strict: bool) -> str:
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": not strict}
    if len(text := json.dumps(whole | {"x-guidance": options})) > _MAX_CHARACTERS:
        raise ValueError(_TOO_LARGE)
    return f"%json {text}"


def _fault(rule: str) -> str:
    """Empty if llguidance can enforce it."""
    failed, faults = LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=_LIMITS)
    return faults[0] if failed else ""


def _refusal(fault: str) -> ValueError:
    cause = re.sub(r"^at \d+\(\d+\): ", "", fault.partition("\n")[0])
    return ValueError(f"the schema cannot be enforced: {cause[:500]}; simplify it")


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

"""A model's way of parting an answer into reasoning, content and calls, found from its template."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._text.template import Template
from ..schema import Schema
from .calls import CONVENTIONS, HARMONY, Convention, ParsedCall, Tools

_STAND_INS = [chr(code) for code in range(0xFDD8, 0xFDF0)]  # noncharacters, which no text holds


class Thinking(NamedTuple):
    opens: str
    closes: str
    label: str = ""  # a word after `opens`
    in_content: bool = False  # its templates take earlier reasoning as a part of the content


_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]", in_content=True),
    Thinking("<|channel>", "<channel|>", "thought"),
)
_SAMPLE = ParsedCall("sample_tool", {"count": 3, "place": "Oslo"})


@dataclass(frozen=True)
class Style:
    thinking: Thinking | None
    calls: Convention | None
    marks: dict[str, int]  # the token of each marker that has one

    @classmethod
    def of(cls, tokenizer: Any) -> "Style":
        source, added = Template(tokenizer).source, tokenizer.get_added_vocab()
        known = [each for each in _THINKING if each.closes in source]
        known += [each for each in _THINKING if each.opens in added and each.closes in added]
        calls = next((each for each in CONVENTIONS if _is_used(each, tokenizer)), None)
        return cls.having(known[0] if known else None, calls, added)

    @classmethod
    def having(
        cls, thinking: Thinking | None, calls: Convention | None, tokens: dict[str, int]
    ) -> "Style":
        markers = [*(thinking[:2] if thinking else ()), *(calls.markers if calls else ())]
        return cls(thinking, calls, {each: tokens[each] for each in markers if each in tokens})

    def without_tools(self) -> "Style":
        return self if self.calls is HARMONY else self.having(self.thinking, None, self.marks)

    @property
    def stand_ins(self) -> dict[str, str]:
        """The parser sees a character in place of each marker's token. So a marker that the
        model spells with ordinary tokens, as when it quotes the user, stays text."""
        return dict(zip(self.marks, _STAND_INS, strict=False))

    def disguised(self, text: str) -> str:
        for marker, character in self.stand_ins.items():
            text = text.replace(marker, character)
        return text

    def opening(self, part: str) -> str:
        """What a model writes to begin `part`: "reasoning_content" or "content"."""
        if self.calls is HARMONY:
            return f"<|channel|>{'final' if part == 'content' else 'analysis'}<|message|>"
        thinking = self.thinking if part != "content" else None
        return thinking.opens + thinking.label if thinking else ""

    def response_template(self) -> dict[str, Any]:
        """For transformers' parser. A call's body stays text, since a model may garble it."""

        def pattern(marker: str) -> str:
            return re.escape(self.disguised(marker))

        regions: dict[str, tuple[str, str]] = {"content": ("", "")}  # what opens and closes each
        if (calls := self.calls) is HARMONY:
            channel, message, end = map(pattern, ("<|channel|>", "<|message|>", "<|end|>"))
            kind = f"(?: ?(?:{pattern('<|constrain|>')})?\\w+)?"
            regions["content"] = f"{channel}(?:final|commentary){kind}{message}", end
            regions["reasoning_content"] = f"{channel}analysis{message}", end
            regions["call"] = pattern(HARMONY.opens), end
        else:
            if thinking := self.thinking:
                start = "" if thinking.opens in self.marks else r"\A"
                opens = rf"{start}\s*{pattern(thinking.opens)}{thinking.label}\s*"
                regions["reasoning_content"] = opens, rf"\s*{pattern(thinking.closes)}\s*"
            if calls and not calls.opens:
                regions["call"] = r'\A\s*(?=\{\s*"(?:name|type)")', ""
            elif calls:
                opens = pattern(calls.opens)
                closes = rf"{pattern(calls.closes)}\s*" if calls.closes else f"(?={opens})"
                regions["call"] = rf"\s*{opens}", closes
        fields = {
            name: {"content_args": {"strip": False}}
            | {k: v for k, v in zip(("open_pattern", "close_pattern"), ends, strict=True) if v}
            for name, ends in regions.items()
        }
        return {"start_anchor_pattern": r"\A", "fields": fields}


def _is_used(convention: Convention, tokenizer: Any) -> bool:
    """Whether it reads back a sample call, as the model's own template writes that."""
    template = Template(tokenizer, prelude=convention.prelude)
    if convention.opens not in template.source:
        return False
    kinds = {"count": {"type": "integer"}, "place": {"type": "string"}}
    properties = {key: kind | {"description": key} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": list(kinds)}
    function = {"name": _SAMPLE.name, "description": "A tool.", "parameters": parameters}
    call = {"id": "sample123", "type": "function", "function": _SAMPLE._asdict()}

    def answering(**fields: Any) -> str:
        messages = [{"role": "user", "content": "Use the tool."}, {"role": "assistant", **fields}]
        return template.text(messages, [{"type": "function", "function": function}])

    try:
        text = answering(content="", tool_calls=[call])
        if convention.opens:
            start = text.rfind(convention.opens) + len(convention.opens)
        else:  # it must stand where an answer would, or it has a marker that we do not know
            start = answering(content=_SAMPLE.name).rfind(_SAMPLE.name)
    except ValueError:
        return False
    # The call is the last thing written, and what ends the turn follows it.
    tools, ends = {_SAMPLE.name: Schema(parameters)}, range(start, min(len(text), start + 500) + 1)
    return any(_reads(convention, text[start:end], tools) for end in ends)


def _reads(convention: Convention, body: str, tools: Tools) -> bool:
    try:
        return convention.read(body, tools) == [_SAMPLE]
    except ValueError:
        return False

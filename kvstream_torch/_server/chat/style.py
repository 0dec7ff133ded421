"""A model's way of parting an answer into reasoning, content and calls, found from its template."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..._text.decoder import special_tokens
from ..._text.template import Template
from ..schema import Schema
from .calls import CONVENTIONS, HARMONY, Convention, ParsedCall, Tools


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
_SAMPLE_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many."},
        "place": {"type": "string", "description": "Where."},
    },
    "required": ["count", "place"],
}
SAMPLE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": _SAMPLE.name, "description": "A tool.", "parameters": _SAMPLE_PARAMETERS},
}


@dataclass(frozen=True)
class Style:
    thinking: Thinking | None
    calls: Convention | None
    marks: dict[str, int]  # the token of each marker that has one
    prelude: str = ""  # Jinja that writes earlier calls, for a template that does not

    @classmethod
    def of(cls, tokenizer: Any) -> "Style":
        source, added = Template(tokenizer).source, tokenizer.get_added_vocab()
        known = [each for each in _THINKING if each.closes in source]
        known += [each for each in _THINKING if each.opens in added and each.closes in added]
        calls, prelude = _convention(tokenizer) if source else (None, "")
        style = cls(known[0] if known else None, calls, {}, prelude)
        marks = {each: added[each] for each in style._markers if _has_token(each, tokenizer)}
        return replace(style, marks=marks)

    def without_tools(self) -> "Style":
        if self.calls is HARMONY:
            return self
        style = replace(self, calls=None)
        return replace(style, marks={k: v for k, v in self.marks.items() if k in style._markers})

    def opening(self, part: str) -> str:
        """What a model writes to begin `part`: "reasoning_content" or "content"."""
        if self.calls is HARMONY:
            return f"<|channel|>{'final' if part == 'content' else 'analysis'}<|message|>"
        thinking = self.thinking if part != "content" else None
        return thinking.opens + thinking.label if thinking else ""

    @property
    def _markers(self) -> list[str]:
        thinking = self.thinking[:2] if self.thinking else ()
        return [*thinking, *(self.calls.markers if self.calls else ())]


def _has_token(marker: str, tokenizer: Any) -> bool:
    """A normalised token stands for the marker only after a space, so a model has learned to
    write the marker in both ways. It is read as text."""
    token = tokenizer.get_added_vocab().get(marker)
    return token in special_tokens(tokenizer) or token in tokenizer.encode(f"a{marker}")


def _convention(tokenizer: Any) -> tuple[Convention | None, str]:
    """The one that reads back a sample call as the model's own template writes it, and the
    prelude that the template needs for that."""
    plain = Template(tokenizer)
    for convention in CONVENTIONS:
        if convention.opens in plain.source and _is_written(convention, plain):
            return convention, ""
    text = _with_call(plain)
    if _SAMPLE.name not in text or _SAMPLE.arguments["place"] in text:
        return None, ""
    # The template shows the tools, and leaves the calls out.
    named = [each for each in CONVENTIONS if each.written and each.opens in plain.source]
    named += [each for each in CONVENTIONS if each.written and _has_token(each.opens, tokenizer)]
    for convention in named:
        if _is_written(convention, Template(tokenizer, prelude=convention.prelude)):
            return convention, convention.prelude
    return None, ""


def _is_written(convention: Convention, template: Template) -> bool:
    text = _with_call(template)
    if convention.opens:
        start = text.rfind(convention.opens) + len(convention.opens)
    else:  # it must stand where an answer would, or it has a marker that we do not know
        start = _answering(template, content=_SAMPLE.name).rfind(_SAMPLE.name)
    # The call is the last thing written, and what ends the turn follows it.
    tools = {_SAMPLE.name: Schema(_SAMPLE_PARAMETERS)}
    ends = range(start, min(len(text), start + 500) + 1)
    return any(_reads(convention, text[start:end], tools) for end in ends)


def _with_call(template: Template) -> str:
    call = {"id": "sample123", "type": "function", "function": _SAMPLE._asdict()}
    return _answering(template, content="", tool_calls=[call])


def _answering(template: Template, **fields: Any) -> str:
    """Empty if the template refuses."""
    messages = [{"role": "user", "content": "Use the tool."}, {"role": "assistant", **fields}]
    try:
        return template.text(messages, [SAMPLE_TOOL])
    except ValueError:
        return ""


def _reads(convention: Convention, body: str, tools: Tools) -> bool:
    try:
        return convention.read(body, tools) == [_SAMPLE]
    except ValueError:
        return False

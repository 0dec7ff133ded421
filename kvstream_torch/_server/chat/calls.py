"""How each family writes a tool call. A convention reads one, and gives the grammar for one."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import from_json

from ..grammar import SPACE, Lark
from ..schema import Schema
from . import arguments

Tools = Mapping[str, Schema]  # the parameters of each, by its name


class ParsedCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Convention:
    """A call's body lies between `opens` and `closes`. Without `closes` it runs to the next
    `opens`, or to the answer's end. This base class is for a body of JSON."""

    name: str
    opens: str
    closes: str = ""
    inner: tuple[str, ...] = ()  # other markers, within a body
    ends: tuple[str, ...] = ()  # markers after which the model waits for the results
    between: str = ""  # two calls
    one_call: bool = False  # its template takes one call in a message
    short_ids: bool = False  # its template takes ids of nine letters and digits
    prelude: str = ""  # Jinja that writes earlier calls, for a template that does not

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opens, self.closes, *self.inner)))

    def read(self, body: str, tools: Tools) -> list[ParsedCall]:
        """Raises ValueError for a body that is no call."""
        value = from_json(body)
        return [_call(each) for each in (value if isinstance(value, list) and value else [value])]

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.literal(f'{{"name": "{name}", "arguments": ')
        return f'{SPACE} {head} {lark.json(schema)} "}}" {SPACE}'

    def calls(self, lark: Lark, tools: Tools, several: bool) -> str:
        """The grammar of an answer's calls, from after the first `opens`."""
        body = lark.either(self.body(lark, name, schema) for name, schema in tools.items())
        rest = f"{body} {lark.marked(self.closes)}"
        again = f"{lark.literal(self.between)} {lark.marked(self.opens)} {rest}"
        return f"{rest} ({again})*" if several else rest


class _JsonList(Convention):
    """[{"name": "add", "arguments": {"a": 1}}, ...]"""

    def calls(self, lark: Lark, tools: Tools, several: bool) -> str:
        call = lark.either(self.body(lark, name, schema) for name, schema in tools.items())
        more = f'("," {call})*' if several else ""
        return f'{SPACE} "[" {call} {more} "]"'

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.literal(f'{{"name": "{name}", "arguments": ')
        number = r'/, "id": "[a-zA-Z0-9]{9}"/?' if self.short_ids else ""
        return f'" "? {head} {lark.json(schema)} {number} "}}"'


class _Xml(Convention):
    """<function=add><parameter=a>1</parameter></function>, with a line for each part."""

    def read(self, body: str, tools: Tools) -> list[ParsedCall]:
        name, parameters = _parts(r"<function=([^>\n]+)>(.*)</function>", body)
        return [ParsedCall(name, arguments.read_xml(parameters, tools.get(name) or Schema({})))]

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.literal(f"\n<function={name}>\n")
        return rf'{head} {arguments.xml_grammar(lark, schema)} "</function>\n"'


class _NamedJson(Convention):
    """add[ARGS]{"a": 1}, where some models put [CALL_ID] and an id after the name."""

    def read(self, body: str, tools: Tools) -> list[ParsedCall]:
        name, text = _parts(r"([^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", body)
        return [_call({"name": name, "arguments": text})]

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        number = f"({lark.marked('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{lark.literal(name)} {number} {lark.marked('[ARGS]')} {lark.json(schema)}"


class _Gemma(Convention):
    """call:add{a:1,unit:QcmQ}, where Q is the one inner marker."""

    def read(self, body: str, tools: Tools) -> list[ParsedCall]:
        name, text = _parts(r"call:([^{\s]+)(\{.*)", body)
        return [_call({"name": name, "arguments": arguments.gemma_to_json(text, *self.inner)})]

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        value = arguments.gemma_grammar(lark, schema, schema.root, self.inner[0])
        return f"{lark.literal(f'call:{name}')} {value}"


class _Harmony(Convention):
    """functions.add <|constrain|>json<|message|>{"a": 1}, with its channel before or within."""

    def read(self, body: str, tools: Tools) -> list[ParsedCall]:
        name, text = _parts(r"functions\.([^<\s]+).*?<\|message\|>(.*)", body)
        return [_call({"name": name, "arguments": text})]

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        return (
            f"{lark.marked(f'functions.{name} <|constrain|>json<|message|>')} {lark.json(schema)}"
        )


class _BareJson(Convention):
    """An answer that is {"name": "add", "parameters": {"a": 1}}, or several parted by `;`."""

    def read(self, body: str, tools: Tools) -> list[ParsedCall]:
        calls = list(map(_call, _json_values(body)))
        if not all(call.name in tools for call in calls):
            raise ValueError("it is an answer in JSON")
        return calls

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        """As one schema, since a literal start would shut out an answer in JSON."""
        parts = {"name": {"const": name}, "parameters": schema.root}
        whole = {"properties": parts, "required": list(parts), "additionalProperties": False}
        return lark.json(schema, whole | {"type": "object"})


_CALLS_IN_CONTENT = """
{%- set written = namespace(messages=[]) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set calls = message.tool_calls | map(attribute='function') | list | tojson %}
        {%- set message = dict(message, tool_calls=none,
                               content=message.content ~ '<|tool_call|>' ~ calls) %}
    {%- endif %}
    {%- set written.messages = written.messages + [message] %}
{%- endfor %}
{%- set messages = written.messages %}
"""

HARMONY = _Harmony(
    "gpt-oss",
    " to=",
    "<|end|>",
    inner=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
    ends=("<|call|>", "<|return|>"),
    one_call=True,
)
CONVENTIONS = (
    Convention("Qwen JSON and Granite 4", "<tool_call>", "</tool_call>", between="\n"),
    _Xml("Qwen XML", "<tool_call>", "</tool_call>", between="\n"),
    _JsonList("Granite 3", "<|tool_call|>", prelude=_CALLS_IN_CONTENT),
    _JsonList("Mistral list", "[TOOL_CALLS]", short_ids=True),
    _NamedJson("Mistral", "[TOOL_CALLS]", inner=("[ARGS]", "[CALL_ID]"), short_ids=True),
    _Gemma("Gemma 4", "<|tool_call>", "<tool_call|>", ('<|"|>',), ("<|tool_response>",)),
    HARMONY,
    _BareJson("Llama 3", "", ends=("<|eom_id|>",), between="; ", one_call=True),
)


def _call(value: Any) -> ParsedCall:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        given = value.get("arguments", value.get("parameters")) or {}
        given = from_json(given) if isinstance(given, str) else given
        if isinstance(given, dict):
            return ParsedCall(value["name"], given)
    raise ValueError("it has no name, or its arguments are no object")


def _parts(pattern: str, body: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(pattern, body.strip(), re.DOTALL)):
        raise ValueError("it is not written as a call")
    return match.groups()


def _json_values(text: str) -> Iterator[Any]:
    while text := text.lstrip("; \n"):
        value, end = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end:]

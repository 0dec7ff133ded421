"""How each family writes a tool call. A convention reads one, and gives the grammar for one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..grammar import SPACE, Lark
from ..schema import Schema
from .arguments import Tags, gemma_grammar, python_grammar
from .values import GEMMA_QUOTE, conformed, read_values

Tools = Mapping[str, Schema]  # the parameters of each, by its name

_NAME = r"[\w.:/-]+"
_FENCE = r"(?:```\w*\s*)?"
_WHOLE_ANSWER = rf'\A\s*{_FENCE}(?:\[\s*)?\{{\s*"(?:name|type)"'
_NO_SCHEMA = Schema({})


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
    begins: str = rf"{_FENCE}[{{\[]"  # a pattern for a body's start; else `opens` is a mention
    bare: str = _WHOLE_ANSWER  # one for a body's start where the model has left out `opens`
    last: str = ""  # the end of a body, where the model writes no `closes` and goes on with text
    short_ids: bool = False  # its template takes ids of nine letters and digits
    written: str = ""  # Jinja that writes `calls`, for a template that does not

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opens, self.closes, *self.inner)))

    @property
    def prelude(self) -> str:
        """Jinja that puts each message's calls in its content."""
        return _CALLS_IN_CONTENT.replace("WRITTEN", self.written)

    def read(self, body: str, tools: Tools) -> list[ParsedCall]:
        """Raises ValueError for a body that is no call."""
        calls = []
        for name, given in self._parse(body.strip(), tools):
            name = name if name in tools else name.removeprefix("functions.")
            schema = tools.get(name, _NO_SCHEMA)
            calls.append(ParsedCall(name, conformed(given, schema, schema.branches(schema.root))))
        if not calls:
            raise ValueError("it holds no call")
        return calls

    def mended(self, body: str) -> list[str]:
        """What a body that does not read may have meant, if the model has closed it."""
        return [body + "}", body.rstrip().removesuffix("}")]

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.literal(f'{{"name": "{name}", "arguments": ')
        return f'{head} {lark.json(schema)} "}}"'

    def calls(self, lark: Lark, tools: Tools, several: bool) -> str:
        """The grammar of an answer's calls, from after the first `opens`."""
        rest = f"{self._any_body(lark, tools)} {lark.marked(self.closes)}"
        return f"{rest} ({SPACE} {lark.marked(self.opens)} {rest})*" if several else rest

    def _any_body(self, lark: Lark, tools: Tools) -> str:
        return lark.either(self.body(lark, name, schema) for name, schema in tools.items())

    def _parse(self, body: str, tools: Tools) -> list[ParsedCall]:
        values = read_values(re.sub(r"\A```\w*|```\Z", "", body))
        return [_call(each) for v in values for each in (v if isinstance(v, list) else [v])]


class _Json(Convention):
    """{"name": "add", "arguments": {"a": 1}}, on a line of its own."""

    def _any_body(self, lark: Lark, tools: Tools) -> str:
        return f"{SPACE} {super()._any_body(lark, tools)} {SPACE}"


class _JsonList(Convention):
    """[{"name": "add", "arguments": {"a": 1}}, ...]"""

    def calls(self, lark: Lark, tools: Tools, several: bool) -> str:
        call = self._any_body(lark, tools)
        more = f'("," " "? {call})*' if several else ""
        return f'{SPACE} "[" {call} {more} "]" {lark.marked(self.closes)}'

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.literal(f'{{"name": "{name}", "arguments": ')
        number = r'/, "id": "[a-zA-Z0-9]{9}"/?' if self.short_ids else ""
        return f'{head} {lark.json(schema)} {number} "}}"'


class _Python(_JsonList):
    """[add(a=1, unit='cm'), ...]. Asked for JSON, these models write a list of that."""

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        return f'{lark.literal(f"{name}(")} {python_grammar(lark, schema)} ")"'

    def mended(self, body: str) -> list[str]:
        return [f"[{body}]", f"{body}]"]


class _Xml(Convention):
    """<function=add><parameter=a>1</parameter></function>, with a line for each part."""

    _TAGS = Tags(r"""<parameter=["']?([^>\n]+?)["']?>""", "</parameter>", padded=True)

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        given = self._TAGS.grammar(
            lark, schema, lambda key: lark.literal(f"<parameter={key}>"), r'"\n"'
        )
        return lark.literal(f"\n<function={name}>\n") + rf' {given} "</function>\n"'

    def mended(self, body: str) -> list[str]:
        return [body.rstrip().removesuffix("</function>").removesuffix("\n") + self._TAGS.tail]

    def _parse(self, body: str, tools: Tools) -> list[ParsedCall]:
        name, text = _parts(rf"""<function=["']?({_NAME})["']?\s*>?(.*)""", body)
        schema = tools.get(name, _NO_SCHEMA)
        text = text.removesuffix("</function>")
        return [ParsedCall(name, self._TAGS.read(text, schema, self.opens))]


class _Glm(Convention):
    """add<arg_key>a</arg_key><arg_value>1</arg_value>, where some put line ends between."""

    _TAGS = Tags(r"<arg_key>\s*([^<]+?)\s*</arg_key>(?:\s*<arg_value>)?", "</arg_value>", False)

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        gap = r'"\n"?'

        def head(key: str) -> str:
            return f"{lark.marked(f'<arg_key>{key}</arg_key>')} {gap} {lark.marked('<arg_value>')}"

        return f"{lark.literal(name)} {gap} {self._TAGS.grammar(lark, schema, head, gap)}"

    def mended(self, body: str) -> list[str]:
        return [body + self._TAGS.tail]

    def _parse(self, body: str, tools: Tools) -> list[ParsedCall]:
        name, text = _parts(rf"({_NAME})(.*)", body)
        return [ParsedCall(name, self._TAGS.read(text, tools.get(name, _NO_SCHEMA), self.opens))]


class _NamedJson(Convention):
    """add[ARGS]{"a": 1}, where some models put [CALL_ID] and an id after the name."""

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        number = f"({lark.marked('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{lark.literal(name)} {number} {lark.marked('[ARGS]')} {lark.json(schema)}"

    def _parse(self, body: str, tools: Tools) -> list[ParsedCall]:
        return _named(rf"({_NAME})(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{{))(.+)", body)


class _Gemma(Convention):
    """call:add{a:1,unit:QcmQ}, where Q is the one inner marker."""

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.literal(f'call:{name}')} {gemma_grammar(lark, schema)}"

    def _parse(self, body: str, tools: Tools) -> list[ParsedCall]:
        return _named(rf"(?:call)?:({_NAME})\s*(\{{.*)", body)


class _Harmony(Convention):
    """functions.add <|constrain|>json<|message|>{"a": 1}, with its channel before or within."""

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        head = lark.marked(f"functions.{name} <|constrain|>json<|message|>")
        return f"{head} {lark.json(schema)}"

    def _parse(self, body: str, tools: Tools) -> list[ParsedCall]:
        return _named(rf"({_NAME}).*?<\|message\|>(.*)", body)


class _BareJson(Convention):
    """An answer that is {"name": "add", "parameters": {"a": 1}}, or several parted by `;`."""

    def calls(self, lark: Lark, tools: Tools, several: bool) -> str:
        call = self._any_body(lark, tools)
        return f'{call} ("; " {call})*' if several else call

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        """As one schema, since a literal start would shut out an answer in JSON."""
        parts = {"name": {"const": name}, "parameters": schema.root}
        whole = {"properties": parts, "required": list(parts), "additionalProperties": False}
        return lark.json(schema, whole | {"type": "object"})


_CALLS_IN_CONTENT = """
{%- set written = namespace(messages=[]) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set calls = message.tool_calls | map(attribute='function') | list %}
        {%- set text %}WRITTEN{% endset %}
        {%- set message = dict(message, tool_calls=none, content=message.content ~ text) %}
    {%- endif %}
    {%- set written.messages = written.messages + [message] %}
{%- endfor %}
{%- set messages = written.messages %}
"""
_AS_JSON = (
    "{% for call in calls %}{{ '\\n' if message.content or not loop.first }}"
    "<tool_call>\n{{ call | tojson }}\n</tool_call>{% endfor %}"
)
_AS_PYTHON = (
    "<|tool_call_start|>[{% for call in calls %}{{ ', ' if not loop.first }}{{ call.name }}("
    "{% for key, value in call.arguments | items %}{{ ', ' if not loop.first }}{{ key }}="
    "{{ value if value is boolean or value is none else value | tojson }}{% endfor %})"
    "{% endfor %}]<|tool_call_end|>"
)

HARMONY = _Harmony(
    "gpt-oss",
    " to=",
    "<|end|>",
    inner=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
    ends=("<|call|>", "<|return|>"),
)
CONVENTIONS = (
    _Json("Qwen JSON and Granite 4", "<tool_call>", "</tool_call>", written=_AS_JSON),
    _Xml(
        "Qwen XML",
        "<tool_call>",
        "</tool_call>",
        begins="<function=",
        bare=r"(?<![^\n])(?<!<tool_call>\s*)<function=",
        last="</function>",
    ),
    _Glm(
        "GLM",
        "<tool_call>",
        "</tool_call>",
        inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        ends=("<|observation|>", "<|user|>"),
        begins=rf"{_NAME}\s*(?:<arg_key>|</tool_call>)",
    ),
    _Python(
        "LFM2",
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        begins=rf"[{{\[]|{_NAME}\(",
        bare=rf"{_WHOLE_ANSWER}|\A\s*\[{_NAME}\(",
        written=_AS_PYTHON,
    ),
    _JsonList("Granite 3", "<|tool_call|>", last="]", written="<|tool_call|>{{ calls | tojson }}"),
    _JsonList("Mistral list", "[TOOL_CALLS]", last="]", short_ids=True),
    _NamedJson(
        "Mistral",
        "[TOOL_CALLS]",
        inner=("[ARGS]", "[CALL_ID]"),
        begins=rf"{_NAME}(?:\[ARGS\]|\[CALL_ID\]|\{{)",
        last="}",
        short_ids=True,
    ),
    _Gemma(
        "Gemma 4",
        "<|tool_call>",
        "<tool_call|>",
        inner=(GEMMA_QUOTE,),
        ends=("<|tool_response>",),
        begins="(?:call)?:",
        bare=rf"(?<![^\n])call:{_NAME}\{{",
    ),
    HARMONY,
    _BareJson("Llama 3", "", ends=("<|eom_id|>",)),
)


def _call(value: Any) -> ParsedCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):  # OpenAI's form
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("it has no name")
    rest = {key: each for key, each in value.items() if key not in ("name", "type", "id")}
    given = next((rest[key] for key in ("arguments", "parameters") if key in rest), rest) or {}
    if "parameters" in rest and "description" in rest:
        raise ValueError("it describes a tool")
    if isinstance(given, str):
        (given,) = list(read_values(given)) or [{}]
    if not isinstance(given, dict):
        raise ValueError("its arguments are no object")
    return ParsedCall(value["name"], given)


def _named(pattern: str, body: str) -> list[ParsedCall]:
    name, text = _parts(pattern, body)
    return [_call({"name": name, "arguments": text})]


def _parts(pattern: str, body: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(pattern, body, re.DOTALL)):
        raise ValueError("it is not written as a call")
    return match.groups()

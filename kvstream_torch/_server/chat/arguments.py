"""Tool arguments that are not written as JSON: Qwen's XML, and Gemma's own notation.

Each grammar writes a value in the family's way where its schema is simple. A value with other
rules, such as a pattern or a length, is written as JSON, which the readers take as well.
"""

import json
import re
from typing import Any

from pydantic_core import from_json

from ..grammar import Lark
from ..schema import Member, Schema, is_any_string, listed_strings, members

_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates print them
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_BARE_KEY = r"[^\s\"{}\[\],:<]+"


def read_xml(text: str, schema: Schema) -> dict[str, Any]:
    if _PARAMETER.sub("", text).strip():
        raise ValueError("it has text outside its parameters")
    parts: dict[str, Any] = {}
    for branch in schema.branches(schema.root):
        if isinstance(properties := branch.get("properties"), dict):
            parts |= properties
    found = _PARAMETER.findall(text)
    return {key: _typed(value, schema.branches(parts.get(key))) for key, value in found}


def _typed(text: str, branches: list[dict[str, Any]]) -> Any:
    """Only the schema tells the string 12 from the number."""
    if any(text in listed_strings(branch) for branch in branches):
        return text
    try:
        value = from_json(_PYTHON.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        return text
    kinds = {str(branch.get("type")) for branch in branches}
    if isinstance(value, str):
        return text if any(map(is_any_string, branches)) else value
    return text if "string" in kinds and not kinds & _TYPES[type(value)] else value


def xml_grammar(lark: Lark, schema: Schema) -> str:
    def parameter(member: Member) -> str:
        value = lark.either(map(rest, schema.branches(member.schema)))
        head = lark.literal(f"<parameter={member.key}>\n")
        return rf'({head} {value} "\n"){"" if member.required else "?"}'

    def rest(branch: dict[str, Any]) -> str:
        if is_any_string(branch):
            return lark.until("</parameter>")
        strings = listed_strings(branch)
        value = lark.either(map(lark.literal, strings)) if strings else lark.json(schema, branch)
        return rf'{value} "\n</parameter>"'

    def parameters(branch: dict[str, Any]) -> str:
        if not schema.strict:
            branch = {key: branch[key] for key in branch.keys() & {"properties", "required"}}
        if (listed := members(branch | {"type": "object"})) is None:
            raise ValueError(
                "for this model a strict tool's parameters may have only type, properties, "
                "required and additionalProperties at their top; move the rest, or drop strict"
            )
        return " ".join(parameter(member) for member in listed if member.schema is not False)

    return lark.either(map(parameters, schema.branches(schema.root)))


def gemma_to_json(text: str, quote: str) -> str:
    def convert(match: re.Match[str]) -> str:
        string, key = match.groups()
        return match[0] if string is None and key is None else json.dumps(key or string)

    mark = re.escape(quote)
    pattern = rf'{mark}(.*?){mark}|"(?:\\.|[^"\\])*"|(?<=[{{,])\s*({_BARE_KEY})(?=\s*:)'
    return re.sub(pattern, convert, text, flags=re.DOTALL)


def gemma_grammar(lark: Lark, schema: Schema, part: Any, quote: str) -> str:
    def value(branch: dict[str, Any]) -> str:
        mark = lark.marked(quote)
        if is_any_string(branch):
            return f"{mark} {lark.until(quote)}"
        if strings := listed_strings(branch):
            return f"{mark} {lark.either(map(lark.literal, strings))} {mark}"
        if branch.get("type") == "array" and branch.keys() == {"type", "items"}:
            item = gemma_grammar(lark, schema, branch["items"], quote)
            return f'"[" ({item} ("," {item})*)? "]"'
        if listed := members(branch):
            return f'"{{" {pairs(listed)} "}}"'
        return lark.json(schema, branch)

    def pairs(listed: list[Member]) -> str:
        """From the last member back: what may come if it is the first written, and if not."""
        first = later = ""
        for member in sorted(listed, key=lambda member: member.key.lower(), reverse=True):
            if member.schema is False:
                continue
            key = member.key if re.fullmatch(_BARE_KEY, member.key) else json.dumps(member.key)
            pair = f"{lark.literal(f'{key}:')} {gemma_grammar(lark, schema, member.schema, quote)}"
            first = lark.either([f"{pair} {later}"] + [first] * (not member.required))
            later = lark.rule(f'("," {pair}){"" if member.required else "?"} {later}')
        return first

    if (key := (id(schema), id(part))) not in lark.named:
        lark.named[key] = lark.name()
        lark.define(lark.named[key], lark.either(map(value, schema.branches(part))))
    return lark.named[key]

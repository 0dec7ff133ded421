"""Reading values as models write them, and giving each the type that its schema asks for."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from ..schema import Branch, Schema, is_any_string, listed_values, member_schema, required

GEMMA_QUOTE = '<|"|>'
BARE_KEY = r"""[^\s"'{}\[\](),<=](?:[^\n"'{}\[\],<=]|\b'\b)*"""

_MARK = re.escape(GEMMA_QUOTE)
_LOOSE = re.compile(
    rf"""{_MARK}(?P<raw>.*?){_MARK}
    | (?<==)"(?P<argument>(?:\\.|[^\\])*?)"(?=\s*[,)])
    | "(?P<quoted>(?:\\.|[^"\\])*+)"
    | '(?P<single>(?:\\.|[^\\])*?)'(?=\s*(?:[,:)\]}}]|\Z))  # some models leave inner ones bare
    | (?<=[\[,])\s*(?P<call>[\w.:/-]+)\((?=\s*\)|[^()=]*=)
    | (?<=[{{(,])\s*(?P<key>{BARE_KEY})(?=[:=])
    | (?P<zeros>(?<![\w.])0+(?=\d))
    | (?P<comma>,\s*(?=[)\]}}]))
    | (?P<word>\b(?:True|False|None)\b|[)=])
    | (?P<unclosed>{_MARK}|["'])""",
    re.DOTALL | re.VERBOSE,
)
_WORDS = {"True": "true", "False": "false", "None": "null", ")": "}}", "=": ":"}
_ESCAPE = re.compile(r"""\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]|\\'|["\\]""")
_MENDED_ESCAPES = {"\\'": "'", '"': '\\"', "\\": "\\\\"}

_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_OF_STRINGS = {"pattern", "format", "minLength", "maxLength"}


def read_values(text: str) -> Iterator[Any]:
    """Values in JSON, in Python or in Gemma's notation, one after another. A call of Python's
    becomes an object with its name and arguments. Raises ValueError for other text."""
    text = _LOOSE.sub(_as_json, text)
    while text := text.lstrip(";, \n"):
        end = json.JSONDecoder().raw_decode(text)[1]
        yield from_json(text[:end], allow_inf_nan=False)  # json would let half a character pass
        text = text[end:]


def _as_json(found: re.Match[str]) -> str:
    match found.lastgroup, found[found.lastgroup or 0]:
        case "raw", text:
            return json.dumps(text)
        case "argument" | "quoted" | "single", text:
            text = _ESCAPE.sub(lambda each: _MENDED_ESCAPES.get(each[0], each[0]), text)
            return json.dumps(json.loads(f'"{text}"', strict=False))
        case "call", name:
            return f'{{"name": "{name}", "arguments": {{'
        case "key", key:
            return json.dumps(key.rstrip())
        case "word", word:
            return _WORDS[word]
        case "unclosed", _:
            raise ValueError("a string has no end")
    return ""


def from_texts(texts: dict[str, str], schema: Schema) -> dict[str, Any]:
    """For arguments that are written bare. Only the schema tells the string 12 from the number."""
    parts = _member_branches(texts, schema, schema.branches(schema.root))
    return {key: _from_text(text, parts[key], schema.enforced) for key, text in texts.items()}


def conformed(value: Any, schema: Schema, branches: list[Branch]) -> Any:
    """Models put quotes round a number or a list, and leave them off a string of digits."""
    kinds = _kinds(branches)
    if not kinds & _TYPES[type(value)]:
        if isinstance(value, str):
            value = _from_text(value, branches, enforced=False)
        elif type(value) is int and "string" in kinds:
            value = str(value)
        elif isinstance(value, float) and value.is_integer() and "integer" in kinds:
            value = int(value)
    if isinstance(value, dict):
        parts = _member_branches(value, schema, branches)
        return {key: conformed(each, schema, parts[key]) for key, each in value.items()}
    if isinstance(value, list):
        arrays = [each for each in branches if "array" in _kinds([each])]
        parts_of_items = (None if "prefixItems" in each else each.get("items") for each in arrays)
        items = [branch for part in parts_of_items for branch in schema.branches(part)]
        return [conformed(each, schema, items) for each in value]
    return value


def _from_text(text: str, branches: list[Branch], enforced: bool) -> Any:
    kinds = _kinds(branches)
    if any(text in (listed_values(branch) or ()) for branch in branches):
        return text
    try:
        if "string" not in kinds:
            (value,) = read_values(text)
            return value
        value = from_json(_WORDS.get(text.strip(), text), allow_inf_nan=False)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):  # a grammar has a string with rules, such as a pattern, quoted
        return value if enforced and not any(map(is_any_string, branches)) else text
    return value if kinds & _TYPES[type(value)] else text


def _member_branches(
    given: dict[str, Any], schema: Schema, branches: list[Branch]
) -> dict[str, list[Branch]]:
    """What each member may be, in the alternatives that the object fits, or else in any."""

    def of(key: str, branch: Branch) -> list[Branch]:
        return schema.branches(member_schema(branch, key))

    def permits(inner: Branch, value: Any) -> bool:
        listed = listed_values(inner)
        return listed is None or str(value).lower() in (str(each).lower() for each in listed)

    def fits(branch: Branch) -> bool:
        return given.keys() >= set(required(branch)) and all(
            any(permits(inner, value) for inner in of(key, branch)) for key, value in given.items()
        )

    objects = [each for each in branches if "object" in _kinds([each])]
    if len(objects) > 1:
        objects = list(filter(fits, objects)) or objects
    parts = {key: [inner for branch in objects for inner in of(key, branch)] for key in given}
    return {key: list(filter(None, found)) or found for key, found in parts.items()}


def _kinds(branches: list[Branch]) -> set[str]:
    """The types that any of them allows."""
    kinds: set[str] = set()
    for branch in branches:
        if (listed := listed_values(branch)) is not None:
            kinds.update(*(_TYPES[type(value)] for value in listed))
        elif "type" in branch:
            named = branch["type"]
            kinds.update(map(str, named if isinstance(named, list) else [named]))
        elif isinstance(branch.get("allOf"), list):
            kinds |= _kinds([each for each in branch["allOf"] if isinstance(each, dict)][:1])
        elif branch.keys() & _OF_STRINGS:
            kinds.add("string")
        else:
            kinds.update(*_TYPES.values())
    return kinds

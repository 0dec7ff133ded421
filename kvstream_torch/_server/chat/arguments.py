"""Tool arguments that are not written as JSON: between tags, in Gemma's notation, or in Python.

Each grammar writes a value in the family's way where its schema is simple. A value with other
rules, such as a pattern or a length, is written as JSON, which the readers take as well.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..grammar import Lark
from ..schema import Branch, Member, Schema, is_any_string, listed_strings, members, properties
from .values import BARE_KEY, GEMMA_QUOTE, from_texts


class Tags(NamedTuple):
    """Each argument is `head`, its value as bare text, and `tail`."""

    head: str  # a pattern, whose group is the key
    tail: str
    padded: bool  # a value has a line end on each side

    def read(self, text: str, schema: Schema, opens: str) -> dict[str, Any]:
        """`opens` begins a call. A value may hold any of the tags, or a whole call."""
        return from_texts(dict(self._texts(text.strip(), schema, opens)), schema)

    def _texts(self, text: str, schema: Schema, opens: str) -> Iterator[tuple[str, str]]:
        if not text:
            return
        heads = list(re.finditer(self.head, text))
        if not heads or heads[0].start():
            raise ValueError("it has text outside its arguments")
        unseen = {key for branch in schema.branches(schema.root) for key in properties(branch)}
        tails_lack = text.count(self.tail) < len(heads)
        current, nested = heads[0], 0  # heads within its value, which have tails of their own
        for head in heads[1:]:
            unseen.discard(current[1])
            value = text[current.end() : head.start()]
            is_closed = value.rstrip().endswith(self.tail)
            if schema.enforced:
                is_next = value.rstrip().endswith("\n" * self.padded + self.tail)
            elif is_closed and value.count(self.tail) > nested:
                is_next = True
            else:  # the model may have forgotten a tail
                is_next = tails_lack and head[1] in unseen and opens not in value
                is_next &= is_closed or value.endswith("\n")
            if is_next:
                yield current[1], self._bare(value)
                current, nested = head, 0
            else:
                nested += is_closed or value.endswith("\n") or not self.padded
        value = text[current.end() :]
        in_example = opens in value and value.count(self.tail) <= nested and not schema.enforced
        if not value.endswith(self.tail) or in_example:
            raise ValueError("its last argument has no end")
        yield current[1], self._bare(value)

    def _bare(self, value: str) -> str:
        if value.rstrip().endswith(self.tail):
            value = value.rstrip().removesuffix(self.tail)
        return value.removeprefix("\n").removesuffix("\n") if self.padded else value

    def grammar(self, lark: Lark, schema: Schema, head: Callable[[str], str], gap: str) -> str:
        """`head` gives a key's expression, and `gap` is the one that follows an argument."""
        pad = "\n" * self.padded

        def value(branch: Branch) -> str:
            if is_any_string(branch):
                return lark.until(pad + self.tail)
            strings = listed_strings(branch)
            inner = (
                lark.either(map(lark.literal, strings)) if strings else lark.json(schema, branch)
            )
            return f"{lark.literal(pad)} {inner} {lark.marked(pad + self.tail)}"

        def argument(member: Member) -> str:
            values = lark.either(map(value, schema.branches(member.schema)))
            return f"({head(member.key)} {values} {gap}){'' if member.required else '?'}"

        return lark.either(" ".join(map(argument, listed)) for listed in _parameters(schema))


def gemma_grammar(lark: Lark, schema: Schema) -> str:
    mark = lark.marked(GEMMA_QUOTE)

    def value(branch: Branch) -> str:
        if is_any_string(branch):
            return f"{mark} {lark.until(GEMMA_QUOTE)}"
        if strings := listed_strings(branch):
            return f"{mark} {lark.either(map(lark.literal, strings))} {mark}"
        if branch.get("type") == "array" and branch.keys() == {"type", "items"}:
            item = any_value(branch["items"])
            return f'"[" ({item} ("," {item})*)? "]"'
        if listed := members(branch):
            listed.sort(key=lambda member: member.key.lower())  # as its template does
            return f'"{{" {_pairs(lark, listed, ":", ",", any_value)} "}}"'
        return lark.json(schema, branch)

    def any_value(part: Any) -> str:
        if (key := (id(schema), id(part))) not in lark.named:
            lark.named[key] = lark.name()
            lark.define(lark.named[key], lark.either(map(value, schema.branches(part))))
        return lark.named[key]

    return any_value(schema.root)


def python_grammar(lark: Lark, schema: Schema) -> str:
    """What stands between a call's parentheses."""

    def value(branch: Branch) -> str:
        spellings = [lark.json(schema, branch)]
        if is_any_string(branch):
            spellings.append(r"/'([^'\\]|\\['\\nrt])*'/")
        elif branch in ({"type": "boolean"}, {"type": "null"}):
            spellings += ['"True"', '"False"'] if branch["type"] == "boolean" else ['"None"']
        plain = (each for each in listed_strings(branch) if not re.search(r"['\\]", each))
        return lark.either([*spellings, *(lark.literal(f"'{each}'") for each in plain)])

    def any_value(part: Any) -> str:
        return lark.either(map(value, schema.branches(part)))

    return lark.either(_pairs(lark, listed, "=", ", ", any_value) for listed in _parameters(schema))


def _parameters(schema: Schema) -> Iterator[list[Member]]:
    """The members of each alternative."""
    for branch in schema.branches(schema.root):
        if not schema.strict:
            branch = {key: branch[key] for key in branch.keys() & {"properties", "required"}}
        if (listed := members(branch | {"type": "object"})) is None:
            raise ValueError(
                "for this model a strict tool's parameters may have only type, properties, "
                "required and additionalProperties at their top; move the rest, or drop strict"
            )
        yield listed


def _pairs(
    lark: Lark, listed: list[Member], sign: str, comma: str, value: Callable[[Any], str]
) -> str:
    """From the last member back: what may come if it is the first written, and if not."""
    first = later = ""
    for member in reversed(listed):
        is_bare = re.fullmatch(BARE_KEY, member.key) and not re.search(r"[()]|\s$", member.key)
        key = member.key if is_bare else json.dumps(member.key)
        pair = f"{lark.literal(key + sign)} {value(member.schema)}"
        first = lark.either([f"{pair} {later}"] + [first] * (not member.required))
        later = lark.rule(f'("{comma}" {pair}){"" if member.required else "?"} {later}')
    return first

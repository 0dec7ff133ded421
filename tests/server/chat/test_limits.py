"""A schema within the limits is followed to the end. Another is refused before the answer."""

import random

import pytest

pytest.importorskip("llguidance")

from kvstream_torch._server.errors import ApiError
from kvstream_torch._server.schema import MAX_ALTERNATIVES, MAX_MEMBERS
from tests.server.chatting import Chat, tool
from tests.server.families import FAMILIES, QWEN, XML

each_family = pytest.mark.parametrize(
    "family",
    [
        pytest.param(v, id=k, marks=() if k == "qwen" else pytest.mark.slow)
        for k, v in FAMILIES.items()
    ],
)


def wanting(schema, strict=False):
    given = {"name": "x", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": given}}


def optional(count):
    listed = {f"k{i}": {"$ref": "#/$defs/flag"} for i in range(count)}
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": listed, "$defs": {"flag": {"type": "boolean"}}}


@each_family
def test_a_forced_call_among_the_most_tools(family):
    chat = Chat(family.tokenizer(), context=2**20)
    tools = [tool(f"t{i}", optional(1)) for i in range(1024)]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    tokens = chat.ramble(random.Random(0), **forced)
    assert chat.read(tokens, tools=tools)["calls"][0][0].startswith("t")


@each_family
def test_a_forced_call_with_the_most_optional_parameters(family):
    chat, wide = Chat(family.tokenizer(), context=2**20), tool("f", optional(MAX_MEMBERS))
    fields = {"tools": [wide], "tool_choice": wide}
    ((_, given),) = chat.read(chat.ramble(random.Random(1), **fields), **fields)["calls"]
    assert all(type(value) is bool for value in given.values())


def test_the_widest_schemas_are_followed_and_wider_ones_are_refused():
    def union(count):
        return {"anyOf": [{"type": "object", "required": [f"k{i}"]} for i in range(count)]}

    chat = Chat(QWEN.tokenizer())
    for schema, most in ((optional, MAX_MEMBERS), (union, MAX_ALTERNATIVES)):
        assert chat.allows('{"k900": true}', **wanting(schema(most)))
        with pytest.raises(ApiError, match=f"at most {most:,} can be enforced"):
            chat.order(**wanting(schema(most + 1)))


@pytest.mark.parametrize(
    "rule",
    [
        {"pattern": "^(?!-)[a-z-]+$"},
        {"pattern": "(a)\\1"},
        {"pattern": "["},
        {"$ref": "other.json"},
        {"minLength": "1"},
    ],
)
@pytest.mark.parametrize("family", [QWEN, XML], ids=["json", "xml"])
def test_what_cannot_be_enforced_is_ignored_unless_the_schema_is_strict(family, rule):
    def tools(strict):
        listed = {"city": {"type": "string"} | rule, "days": {"type": "integer"}, "spot": {}}
        return [tool("weather", strict=strict, **listed, unit={"enum": ["C"]})]

    chat, call = Chat(family.tokenizer()), family.first
    assert chat.allows(call, tools=tools(False), tool_choice="required")
    assert not chat.allows(call.replace("3", "x"), tools=tools(False), tool_choice="required")
    with pytest.raises(ApiError, match="in the tool weather, the schema cannot be enforced"):
        chat.order(tools=tools(True))

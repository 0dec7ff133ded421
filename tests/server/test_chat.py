"""Tools, schemas and reasoning, with the model's answers given in advance."""

import random

import pytest
import torch

pytest.importorskip("llguidance")

from kvstream_torch._server.errors import ApiError
from tests.hf.tokenizer import byte_tokenizer
from tests.server.chatting import USER, Chat
from tests.server.families import (
    ARGUMENTS,
    FAMILIES,
    GEMMA,
    GPT_OSS,
    GRANITE_3,
    LLAMA,
    MISTRAL,
    QWEN,
    TOOLS,
    XML,
)

each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


@each_family
def test_calls_are_read_and_the_grammar_allows_them(family):
    chat, calls = Chat(family.tokenizer()), [("weather", ARGUMENTS), ("now", {})]
    assert chat.orders.chats.style.calls.name == family.convention
    one, two = family.first + family.last, family.first + (family.second or "") + family.last
    assert chat.read(one, tools=TOOLS) == {"calls": calls[:1]}
    assert chat.read(two, tools=TOOLS) == {"calls": calls[: 1 + bool(family.second)]}
    assert chat.read(two, tools=TOOLS, parallel_tool_calls=False) == {"calls": calls[:1]}
    for choice in ("auto", "required"):
        assert chat.allows(two, tools=TOOLS, tool_choice=choice)
        assert not chat.allows(one.replace("3", "x"), tools=TOOLS, tool_choice=choice)
    assert chat.allows(one, tools=TOOLS, tool_choice=TOOLS[0])
    assert chat.allows(two, tools=TOOLS, tool_choice=TOOLS[0]) == (one == two)
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    for choice in ("none", TOOLS[1], only_now):
        assert not chat.allows(one, tools=TOOLS, tool_choice=choice)


@each_family
def test_an_answer_without_a_call(family):
    chat = Chat(family.tokenizer())
    head = "<|channel|>final<|message|>" * (family is GPT_OSS)
    for tools in ([], TOOLS):
        assert chat.read(f"{head} a < b, né \n", tools=tools) == {"content": " a < b, né \n"}
        in_json = {"tools": tools, "response_format": {"type": "json_object"}}
        assert chat.allows(head + '{"a": [1]}', **in_json)
        assert not chat.allows(head + "Hello", **in_json)
    for choice, allowed in (("auto", True), ("none", True), ("required", False)):
        assert chat.allows(head + "Hello", tools=TOOLS, tool_choice=choice) == allowed


@each_family
def test_whatever_the_grammar_allows_is_a_valid_call(family):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    properties = {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "x-y": {"type": "array", "items": {"type": ["boolean", "null"]}},
        "mode": {"enum": ["1", "true"]},
        "size": {"type": "integer", "minimum": 5, "maximum": 7},
        "node": {"$ref": "#/$defs/node"},
    }
    closed = {"additionalProperties": False}
    schema = {"properties": properties, "required": ["code", "x-y"], **closed}
    schema["$defs"] = {"node": node | closed}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    chat, rng = Chat(family.tokenizer()), random.Random(0)
    for _ in range(6):
        tokens = chat.ramble(rng, tools=[tool], tool_choice=tool)
        ((name, given),) = chat.read(tokens, tools=[tool], tool_choice=tool)["calls"]
        assert name == "f" and given.keys() <= properties.keys()
        assert given["code"].isdigit() and len(given["code"]) == 2
        assert all(item is None or type(item) is bool for item in given["x-y"])
        assert given.get("mode", "1") in ("1", "true") and given.get("size", 5) in (5, 6, 7)
        assert given.get("node", {}).keys() <= {"next"}


@pytest.mark.parametrize(
    ("family", "opening", "answer"),
    [
        (QWEN, "", "<think>\nAdd them.\n</think>\n\n"),
        (QWEN, "<think>\n", "Add them.\n</think>\n\n"),
        (QWEN._replace(markers=[]), "{# </think> #}<think>\n", "Add them.</think>"),
        (MISTRAL, "", "[THINK]Add them.[/THINK]"),
        (GEMMA, "", "<|channel>thought\nAdd them.\n<channel|>"),
        (GEMMA, "<|channel>thought\n", "Add them.<channel|>"),
        (GPT_OSS, "", "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant"),
    ],
)
def test_reasoning_is_split_off_and_is_free_under_a_grammar(family, opening, answer):
    chat, reasoning = Chat(family.tokenizer(opening)), {"reasoning_content": "Add them."}
    final = answer + "<|channel|>final<|message|>" * (family is GPT_OSS)
    assert chat.read(final + "Four") == reasoning | {"content": "Four"}
    assert chat.read(answer[: answer.index("them")]) == {"reasoning_content": "Add "}
    call = answer + family.first + family.last
    assert chat.read(call, tools=TOOLS) == reasoning | {"calls": [("weather", ARGUMENTS)]}
    assert chat.allows(call, tools=TOOLS, tool_choice="required")
    assert chat.allows(final + "{}", response_format={"type": "json_object"})


def test_a_continued_message_stays_in_its_field():
    chat = Chat(QWEN.tokenizer())
    thought, said = ({"role": "assistant", key: "So"} for key in ("reasoning_content", "content"))
    assert chat.read(" a</think>b", messages=[USER, thought]) == {
        "reasoning_content": " a",
        "content": "b",
    }
    assert Chat(GPT_OSS.tokenizer()).read(" a", messages=[USER, said]) == {"content": " a"}
    with pytest.raises(ApiError, match="cannot be continued"):
        chat.order([USER, said], response_format={"type": "json_object"})


def test_what_only_looks_like_a_call_is_content():
    chat = Chat(QWEN.tokenizer())
    for text in ("<tool_call>\n{oops}\n</tool_call>", '<tool_call>\n{"name": "now", "argu'):
        assert chat.read(text, tools=TOOLS) == {"content": text}
    spelled = byte_tokenizer().encode(QWEN.first)
    assert chat.read(spelled, tools=TOOLS) == {"content": QWEN.first}
    assert chat.read(QWEN.first) == {"content": QWEN.first}  # no tools were offered
    assert chat.read(f"Wait.\n{QWEN.first}", tools=TOOLS)["content"] == "Wait."
    person = '{"name": "Ann", "age": 3}'
    assert Chat(LLAMA.tokenizer()).read(person, tools=TOOLS) == {"content": person}


def test_an_xml_value_keeps_its_spaces_and_takes_its_schemas_type():
    values = {"city": "  a\n", "days": "4", "spot": "None", "more": "[1]"}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    call = f"<tool_call>\n<function=weather>\n{body}</function>\n</tool_call>"
    expected = {"city": "  a\n", "days": 4, "spot": None, "more": [1]}
    assert Chat(XML.tokenizer()).read(call, tools=TOOLS) == {"calls": [("weather", expected)]}


def round_trip():
    calls = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in ("weather", "now")
    ]
    return [
        USER,
        {"role": "assistant", "content": None, "tool_calls": calls, "reasoning": "Hmm"},
        {"role": "tool", "tool_call_id": "call_now", "content": "noon"},
        {"role": "tool", "tool_call_id": "call_weather", "content": "rain"},
    ]


@each_family
def test_calls_results_and_reasoning_reach_the_template(family):
    prompt = Chat(family.tokenizer()).prompt(round_trip(), reasoning_effort="high")
    words = ["high", "weather", "now", "rain", "noon"]
    assert sorted(words, key=prompt.index) == words and "Hmm" in prompt
    assert ("call_now" in prompt) == ("Mistral" not in family.convention)


def test_a_result_needs_its_calls_id():
    with pytest.raises(ApiError, match=r"messages\[1\].tool_call_id is missing"):
        Chat(QWEN.tokenizer()).order([USER, {"role": "tool", "content": "noon"}])


def test_a_template_that_skips_calls_gets_them_with_their_marker():
    chat = Chat(GRANITE_3.tokenizer())
    messages = [*round_trip(), {"role": "user", "content": "<|tool_call|>"}]
    marker = chat.tokenizer.convert_tokens_to_ids("<|tool_call|>")
    assert chat.order(messages).prompts[0].tokens.count(marker) == 1


def test_earlier_reasoning_is_a_part_of_the_content_where_the_template_wants_that():
    template = (
        "{% for m in messages %}{{ m.reasoning_content }}"
        "{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for p in m.content %}{{ p['thinking'] }}/{{ p['text'] }}{% endfor %}"
        "{% endif %}{% endfor %}{# [/THINK] #}"
    )
    said = {"role": "assistant", "content": "Four", "reasoning_content": "Add"}
    assert Chat(byte_tokenizer(template)).prompt([USER, said, USER]) == "HiAdd//FourHi"


def test_variables_reach_the_template():
    chat = Chat(QWEN.tokenizer("{{ enable_thinking }} {{ mood }}"))
    assert chat.prompt(reasoning_effort="none").endswith("False ")
    given = {"enable_thinking": False, "mood": "calm"}
    assert chat.prompt(reasoning_effort="low", chat_template_kwargs=given).endswith("False calm")


def test_an_unknown_convention_is_refused_by_the_models_name():
    other = QWEN._replace(call="<tool_call>{{ f.name }}({{ f.arguments }})</tool_call>")
    wrapped = LLAMA._replace(call=f"<CALL>{LLAMA.call}</CALL>")
    for tokenizer in (byte_tokenizer(), other.tokenizer(), wrapped.tokenizer()):
        for fields in ({"tools": TOOLS}, {"messages": round_trip()}):
            with pytest.raises(ApiError, match="template of tiny writes tool calls in no conv"):
                Chat(tokenizer).order(**fields)


def test_only_a_strict_schema_is_refused_for_a_keyword_that_cannot_be_enforced():
    def wanting(strict):
        schema = {"name": "x", "schema": {"type": "array", "uniqueItems": True}, "strict": strict}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}

    chat = Chat(QWEN.tokenizer())
    assert chat.allows("[1]", **wanting(False)) and not chat.allows("{}", **wanting(False))
    with pytest.raises(ApiError, match="uniqueItems"):
        chat.order(**wanting(True))


@each_family
def test_looking_ahead_gives_the_masks_of_a_draft_and_changes_nothing(family):
    chat = Chat(family.tokenizer())
    stepped, looking = (chat.order(tools=TOOLS, tool_choice="required").matcher for _ in "ab")
    tokens = chat.tokenizer.encode(f"{family.first}{family.last}<end>")
    masks = []
    for token in tokens:
        masks += stepped.ahead([])
        if stepped.finished:
            break
        stepped.accept(token)
    for i, token in enumerate(tokens[: len(masks) - 1]):
        found = looking.ahead(tokens[i : i + 3])
        assert len(found) >= min(4, len(masks) - i)
        assert all(map(torch.equal, found, masks[i:]))
        assert len(looking.ahead([token, 2**20, token])) == 2
        looking.accept(token)

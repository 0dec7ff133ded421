"""Every message and every field of a tool reaches the model, whatever its template does."""

import json
import random
import re

import pytest

pytest.importorskip("llguidance")

from kvstream_torch._server.errors import ApiError
from tests.hf.tokenizer import byte_tokenizer
from tests.server.chatting import USER, Chat, tool
from tests.server.families import QWEN

TOOLS = [tool("f", x={"type": "string"})]
CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)
PLAIN = "{{ m.content }}" + CALLS


def template(turn=PLAIN, refuses="false", head="{{ tools | tojson }}", over="messages"):
    return (
        f"{head}{{% for m in {over} %}}{{% set before = loop.previtem or {{}} %}}"
        f"{{{{ raise_exception('not so') if {refuses} }}}}<{{{{ m.role }}}}>{turn};{{% endfor %}}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )


HABITS = {  # each is that of some family's template
    "keeps all": template(),
    "refuses a later system message": template(refuses="m.role == 'system' and not loop.first"),
    "drops a later system message": template(
        "{% if m.role != 'system' or loop.first %}" + PLAIN + "{% endif %}"
    ),
    "moves system messages to the top": template(
        head="{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
        over="messages if m.role != 'system'",
    ),
    "has no system role": template(refuses="m.role == 'system'"),
    "wants turns to alternate": template(
        refuses="m.role == before.role != 'tool' or (m.role == 'user' and before.role == 'tool')"
        " or (m.role == 'assistant' and before.role not in ('user', 'tool'))"
        " or (m.role == 'assistant' and not (m.content or m.tool_calls))"
        " or (before.tool_calls and m.role != 'tool')"
    ),
    "drops words beside a call": template("{{ m.content if not m.tool_calls }}" + CALLS),
    "writes one call": template(PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
    "cuts at the end of reasoning": template("{{ m.content.split('</think>')[-1] }}" + CALLS),
    "reads only parts": template("{% for p in m.content %}{{ p.text }}{% endfor %}" + CALLS),
}
each_habit = pytest.mark.parametrize("source", HABITS.values(), ids=HABITS)


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def calling(words, *values):
    functions = [{"name": "f", "arguments": {"x": value}} for value in values]
    calls = [{"id": each["arguments"]["x"], "function": each} for each in functions]
    return said("assistant", words, tool_calls=calls)


def any_conversation(rng):
    words, messages, waiting = (f"W{i}W" for i in range(99)), [], []
    for kind in rng.choices("sduuaecctttt", k=rng.randint(1, 8)):
        text = f"{next(words)} </think> {next(words)}"
        if kind == "c":
            waiting = [next(words) for _ in range(rng.randint(1, 2))]
            messages.append(calling(rng.choice([None, text]), *waiting))
        elif kind == "t":
            messages.append(said("tool", text, tool_call_id=waiting.pop() if waiting else "lost"))
        else:
            role = {"s": "system", "d": "developer", "u": "user"}.get(kind, "assistant")
            messages.append(said(role, "" if kind == "e" else text))
    return messages + [USER] * (messages[-1]["role"] == "assistant")


@each_habit
def test_no_message_is_dropped(source):
    chat, rng = Chat(byte_tokenizer(source)), random.Random(0)
    for _ in range(40):
        messages = any_conversation(rng)
        prompt = chat.prompt(messages, tools=TOOLS)
        assert set(re.findall(r"W\d+W", prompt)) == set(re.findall(r"W\d+W", json.dumps(messages)))


@each_habit
def test_a_later_system_message_leaves_the_prompt_before_it_as_it_was(source):
    chat = Chat(byte_tokenizer(source))
    messages = [said("system", "A"), said("developer", "B"), said("user", "Q")]
    for step in ([], [calling("So", "c"), said("tool", "R", tool_call_id="c")]):
        before = chat.prompt(messages + step, tools=TOOLS).removesuffix(";<assistant>")
        messages += [*step, said("system", "Mind this")]
        after = chat.prompt(messages, tools=TOOLS)
        assert after.startswith(before) and "Mind this" in after[len(before) :]


def test_a_message_that_no_rewrite_saves_is_refused():
    chat = Chat(byte_tokenizer(template(over="messages[-9:]")))
    with pytest.raises(ApiError, match="would leave out the user message that begins 'First'"):
        chat.prompt([said("user", "First"), *[said("assistant", "A"), USER] * 5])


def test_words_come_before_their_call_and_within_a_turn():
    turn = "{{ '<model>' if m.role == 'assistant' != before.role }}" + CALLS + "{{ m.content }}"
    source = template(turn + "{{ '<end>\\n' if CLOSES }}").replace("<{{ m.role }}>", "")
    messages = [USER, calling("Checking.", "c"), said("tool", "R", tool_call_id="c")]
    continuing = source.replace("CLOSES", "m.role != 'assistant'")
    assert "<model>Checking.;<tool_call>" in Chat(byte_tokenizer(continuing)).prompt(messages)
    prompt = Chat(byte_tokenizer(source.replace("CLOSES", "true"))).prompt(messages)
    assert "<model><tool_call>" in prompt and "Checking." in prompt


def test_reasoning_at_the_start_of_the_content_is_reasoning():
    chat = Chat(QWEN.tokenizer())
    inline, apart = said("assistant", "<think>\nAdd\n</think>\n\n4"), said("assistant", "4")
    assert chat.prompt([USER, inline, USER]) == chat.prompt(
        [USER, apart | {"reasoning": "Add"}, USER]
    )


def test_an_image_is_a_note_unless_the_question_is_about_it():
    chat = Chat(QWEN.tokenizer())
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "x"}}]
    shown, call = said("user", parts), calling(None, "c")
    for messages in (
        [shown, said("assistant", "No"), USER],
        [USER, call, said("tool", parts, tool_call_id="c")],
        [USER, call, said("tool", "R", tool_call_id="c"), shown],
    ):
        assert "See\n[Left out here: an image." in chat.prompt(messages)
    for messages in ([shown], [shown, said("system", "Mind this")]):
        with pytest.raises(ApiError, match="the last message has an image"):
            chat.prompt(messages)


SELECTIVE = template(  # it shows an object's members and a description, and follows nothing else
    head="{% macro show(s) %}{{ s.description }}{% for k, p in s.get('properties', {}) | items %}"
    "{{ k }}:{{ p.type }}({{ show(p) }}){% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ show(t.function.parameters) }}{% endfor %}"
)
PLACE, NODE = {"$ref": "#/$defs/place"}, {"$ref": "#/$defs/node"}
DEFINITIONS = {
    "place": {"type": "object", "properties": {"street": {"type": "string"}}},
    "node": {"type": "object", "properties": {"next": NODE, "at": PLACE}},
}


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"to": PLACE}},
        {"properties": {"to": {"anyOf": [PLACE, {"type": "null"}], "default": None}}},
        {"properties": {"to": {"allOf": [PLACE]}}},
        {"properties": {"to": {"oneOf": [PLACE, {"type": "string"}]}}},
        {"properties": {"to": {"type": "array", "items": PLACE}}},
        {"properties": {"to": {"type": "object", "additionalProperties": PLACE}}},
        {"properties": {"to": NODE}},
        {"oneOf": [PLACE, {"properties": {"town": {"type": "string"}}}]},
        PLACE,
    ],
)
def test_the_model_sees_the_fields_behind_a_reference(parameters):
    tools = [tool("ship", parameters | {"$defs": DEFINITIONS})]
    assert "street" in Chat(byte_tokenizer(SELECTIVE)).prompt(tools=tools)
    whole = Chat(byte_tokenizer(template())).prompt(tools=tools)
    assert json.dumps(tools[0]["function"]["parameters"]) in whole


def test_references_that_double_at_each_level_are_refused():
    def pair(level):
        return {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/{level + 1}"})}  # noqa: RUF024

    parameters = pair(-1) | {"$defs": {str(level): pair(level) for level in range(40)}}
    with pytest.raises(ApiError, match="with their references written out"):
        Chat(byte_tokenizer(SELECTIVE)).prompt(tools=[tool("f", parameters)])


@pytest.mark.parametrize(
    ("levels", "chosen"),
    [
        (["xhigh", "medium", "low"], {"high": "xhigh", "max": "xhigh", "none": "low"}),  # Qwen3.8
        (["none", "high"], {"medium": "high", "low": "high", "none": "none"}),  # Mistral Medium
        (None, {"max": "high", "minimal": "low", "medium": "medium", "own": "own"}),  # gpt-oss
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(levels, chosen):
    refuses = f"reasoning_effort and reasoning_effort not in {levels}" if levels else "false"
    chat = Chat(byte_tokenizer(template(refuses=refuses, head="{{ reasoning_effort }}")))
    assert {asked: chat.prompt(reasoning_effort=asked).split("<")[0] for asked in chosen} == chosen

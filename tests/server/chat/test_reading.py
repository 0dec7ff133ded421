"""Answers as models really write them: loosely, and with the markers mentioned in their text."""

from functools import cache

import pytest
from tokenizers import AddedToken, normalizers

pytest.importorskip("llguidance")

from tests.hf.tokenizer import byte_tokenizer
from tests.server.chatting import Chat, tool
from tests.server.families import FAMILIES, QWEN, XML

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [tool("put", text=TEXT, line=NUMBER, rest={}), tool("now")]
PUT = ("put", {"text": "a", "line": 7})
JSON = '{"name": "put", "arguments": {"text": "a", "line": 7}}'


@cache
def chat(family, opening=""):
    return Chat(FAMILIES[family].tokenizer(opening))


def xml(name="put", /, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def glm(name="put", /, **values):
    pairs = (f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in values.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def gemma(body):
    return f"<|tool_call>{body}<tool_call|>".replace("~", '<|"|>')


def lfm2(body):
    return f"<|tool_call_start|>{body}<|tool_call_end|>"


CALL = xml(text="a", line=7)


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("qwen", f"<tool_call>\n{JSON}"),
        ("qwen", f"<tool_call>{JSON[:-1]}</tool_call>"),
        ("qwen", f"<tool_call>{JSON}}}</tool_call>"),
        ("qwen", f"<tool_call>\n```json\n{JSON}\n```\n</tool_call>"),
        ("qwen", JSON),
        ("qwen", f"```json\n{JSON}\n```"),
        ("qwen", "<tool_call>{'name': 'put', 'arguments': {text: 'a', 'line': 7,}}</tool_call>"),
        ("qwen", '<tool_call>{"name": "functions.put", "text": "a", "line": "7"}</tool_call>'),
        ("llama", f'{{"type": "function", "function": {JSON}}}'),
        ("qwen xml", CALL.removeprefix("<tool_call>\n")),
        ("qwen xml", CALL.removeprefix("<tool_call>\n").removesuffix("</tool_call>")),
        ("qwen xml", CALL.replace("</function>", "")),
        ("qwen xml", CALL.replace("a\n</parameter>", "a")),
        ("qwen xml", CALL.replace("7\n</parameter>", "7")),
        ("qwen xml", CALL.replace("\n", "")),
        ("qwen xml", CALL.replace("=put>", '="put">')),
        ("glm", glm(text="a", line=7).replace("<arg_value>a", "a")),
        ("glm", glm(text="a", line=7).replace("7</arg_value>", "7")),
        ("glm", glm(text="a", line=7).removesuffix("</tool_call>")),
        ("gemma", gemma(":put{text:~a~, line: 7}")),
        ("gemma", gemma('call:put{"text":"a",line:~7~}')),
        ("gemma", gemma("call:put{text:~a~,line:7}").removeprefix("<|tool_call>")),
        ("lfm2", lfm2("put(text='a', line=07,)")),
        ("lfm2", lfm2(f"[{JSON}]")),
        ("lfm2", "[put(text='a', line=7)]"),
        ("lfm2", lfm2("[put(text='a', line=7)]") + "[put(text='a', line=7)]<|tool_call_end|>"),
        ("mistral", '[TOOL_CALLS]put{"text": "a", "line": 7}'),
        ("gpt-oss", ' to=put<|channel|>analysis json<|message|>{"text": "a", "line": 7.0}'),
    ],
)
def test_a_call_that_is_written_loosely_is_still_a_call(family, answer):
    reply = chat(family).read(answer, tools=TOOLS)
    assert repr(reply) == repr({"calls": [PUT]})


@pytest.mark.parametrize(
    ("family", "answer", "content"),
    [
        ("qwen xml", "So.\n\n" + CALL.removeprefix("<tool_call>\n"), "So."),
        ("qwen xml", CALL.removesuffix("\n</tool_call>") + "\nDone.", "Done."),
        ("qwen xml", f"I use <tool_call> for it.\n{CALL}", "I use <tool_call> for it."),
        ("qwen", f"<tool_call>{{oops</tool_call><tool_call>{JSON}", "<tool_call>{oops</tool_call>"),
        ("mistral", '[TOOL_CALLS]put[ARGS]{"text": "a", "line": 7}\nDone.', "Done."),
    ],
)
def test_words_beside_a_call_are_content(family, answer, content):
    assert chat(family).read(answer, tools=TOOLS) == {"content": content, "calls": [PUT]}


@pytest.mark.parametrize("lacks", ["</tool_call>", "</function>", "</parameter>"])
def test_a_call_that_lacks_an_end_does_not_swallow_the_next(lacks):
    first = "".join(CALL.rsplit(f"\n{lacks}", 1))
    assert chat("qwen xml").read(f"{first}\n{CALL}", tools=TOOLS) == {"calls": [PUT, PUT]}


@pytest.mark.parametrize(
    "text",
    [
        'END = "</parameter>"\nprint(END)',
        'OPEN = "<parameter=line>"',
        "a <tool_call> b </tool_call> c <think></think> </function> </arg_value> d",
        f"As here:\n{xml('other', a=1, b=2)}\nor {glm('other', a=1, b=2)}\nThe end.",
        "</tool_call>" * 70,
        f"{CALL}\n{xml('now')}\n{glm(text='b', line=1)}",
    ],
)
@pytest.mark.parametrize(("family", "call"), [("qwen xml", xml), ("glm", glm)])
def test_an_argument_may_hold_any_marker(family, call, text):
    for given in ({"text": text, "line": 7}, {"line": 7, "text": text}):
        assert chat(family).read(call(**given), tools=TOOLS) == {"calls": [("put", given)]}
        cut = call(**given)[: call(**given).index(text) + len(text)]
        assert chat(family).read(cut, is_whole=False, tools=TOOLS) == {"content": cut}


def test_a_forced_argument_may_mention_its_closing_tag():
    call, forced = xml(text='END = "</parameter>"'), {"tools": TOOLS, "tool_choice": "required"}
    assert chat("qwen xml").allows(call, **forced)
    assert chat("qwen xml").read(call, **forced)["calls"][0][1] == {"text": 'END = "</parameter>"'}


@pytest.mark.parametrize(
    ("family", "answer", "given"),
    [
        (
            "gemma",
            gemma("call:put{rest:{Due date:~May~,dc:x:None}}"),
            {"Due date": "May", "dc:x": None},
        ),
        ("lfm2", lfm2('[put(rest="say "hi" twice")]'), 'say "hi" twice'),
        ("lfm2", lfm2("[put(rest='sed -n '1,9p' f.py\n')]"), "sed -n '1,9p' f.py\n"),
        (
            "lfm2",
            lfm2("""[put(rest={"a": [true, None, 'it\\'s']})]"""),
            {"a": [True, None, "it's"]},
        ),
        ("qwen", '{"name": "put", "arguments": {"rest": "\\d\n\\u00e9\\\\n"}}', "\\d\né\\n"),
        ("qwen", '<tool_call>{"name": "put", "rest": "</tool_call>"}</tool_call>', "</tool_call>"),
    ],
)
def test_values_in_each_notation(family, answer, given):
    assert chat(family).read(answer, tools=TOOLS) == {"calls": [("put", {"rest": given})]}


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("qwen xml", "A call has <function=now></function> in it."),
        ("qwen xml", "So:\n<function=example>\n</function>"),
        ("qwen xml", "So:\n```\n<function=now>\n</function>\n```"),
        ("qwen xml", f"Write `{xml('now')}` to ask."),
        ("qwen xml", f"It looks like {xml('example')} there."),
        ("qwen xml", "Such models open with <think> and close with </think>."),
        ("qwen", f"{JSON}\nis how I would call it."),
        ("qwen", '{"name": "now", "description": "The time", "parameters": {}}'),
        ("qwen", "<tool_call>{" * 200),
        ("qwen", '<tool_call>{"name": "put", "arguments": {"rest": 1e999}}</tool_call>'),
        ("glm", "Use <tool_call> and then </tool_call>."),
    ],
    ids=lambda value: value[:30],
)
def test_a_marker_that_is_only_mentioned_stays_text(family, answer):
    assert chat(family).read(answer, tools=TOOLS) == {"content": answer}


def test_a_grammar_that_forbids_calls_is_not_passed_by_a_bare_one():
    bare = CALL.removeprefix("<tool_call>\n").removesuffix("</tool_call>")
    assert chat("qwen xml").read(bare, tools=TOOLS, tool_choice="none") == {"content": bare}


def test_a_call_in_reasoning_counts_only_where_the_answer_ends_with_it():
    thinking, draft = chat("qwen xml", "<think>\n"), xml(text="draft")
    for thought, rest in [
        ("I need it.", f"\n\n{CALL}"),
        (f"Maybe {draft}\nNo.", f"\n{CALL}\n"),
        (f"Maybe {draft}", f"\n</think>\n\n{CALL}"),
        (f"Maybe {draft[:30]}", f"</think>{CALL}"),
        ("The tag is `</think>`, so.", f"</think>{CALL}"),
    ]:
        reply = thinking.read(thought + rest, tools=TOOLS)
        assert reply == {"reasoning_content": thought, "calls": [PUT]}
    assert thinking.read(CALL, is_whole=False, tools=TOOLS) == {"reasoning_content": CALL}


def test_a_stop_string_ends_only_the_content():
    thinking, stop = chat("qwen xml", "<think>\n"), ["Q:", "\n\n", "line", "<turn>"]
    reply = thinking.read("Q: a\n\nb\n</think>\n\n42\nQ: next", stop=stop)
    assert reply == {"reasoning_content": "Q: a\n\nb", "content": "42\n"}
    assert thinking.read(f"</think>So\n\n{CALL}", stop=stop, tools=TOOLS)["calls"] == [PUT]
    tokenizer = XML.tokenizer("<think>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<x>"]})
    reply = Chat(tokenizer).read("a<x>b</think>c<x>d", stop="<x>")
    assert reply == {"reasoning_content": "ab", "content": "c"}


def test_gpt_oss_parts_its_messages_by_their_headers():
    def message(channel, text):
        return f"<|channel|>{channel}<|message|>{text}"

    parts = [message("analysis", "Set to=1."), message("markdown", "Go to=2.")]
    for between in ("<|end|><|start|>assistant", ""):
        reply = chat("gpt-oss").read(between.join(parts), tools=TOOLS)
        assert reply == {"reasoning_content": "Set to=1.", "content": "Go to=2."}
    assert chat("gpt-oss").read("No header") == {"content": "No header"}
    assert chat("gpt-oss").read("<|channel|>fin", is_whole=False) == {}


@pytest.mark.parametrize("special", [False, True])
def test_markers_that_the_tokenizer_normalises(special):
    tokenizer = byte_tokenizer(QWEN.tokenizer().chat_template)
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.add_tokens(
        [AddedToken(each, normalized=True, special=special) for each in QWEN.markers]
    )
    answer = f"<think>a </think> <tool_call>{JSON} </tool_call>"
    assert Chat(tokenizer).read(answer, tools=TOOLS) == {"reasoning_content": "a", "calls": [PUT]}


def by(kind, **properties):
    listed = {"by": {"const": kind}, **properties}
    return {"type": "object", "properties": listed, "required": list(listed)}


@pytest.mark.parametrize(
    ("part", "text", "value"),
    [
        ({"oneOf": [TEXT, {"type": "null"}]}, "12", "12"),
        ({"oneOf": [TEXT, {"type": "null"}]}, "null", None),
        ({"allOf": [{"$ref": "#/$defs/text"}, {"description": "x"}]}, "true", "true"),
        ({"$ref": "#/$defs/text", "description": "x"}, "[1]", "[1]"),
        ({"allOf": [NUMBER, {"minimum": 1}]}, "12", 12),
        ({"type": ["integer", "string"]}, "012", "012"),
        ({"type": "string", "minLength": 1}, '"use strict"', '"use strict"'),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array", "items": TEXT}, "['a', 12]", ["a", "12"]),
        (NUMBER, "many", "many"),
    ],
)
@pytest.mark.parametrize(("family", "call"), [("qwen xml", xml), ("glm", glm)])
def test_a_value_takes_its_schemas_type(family, call, part, text, value):
    parameters = {"properties": {"x": part}, "$defs": {"text": TEXT}}
    reply = chat(family).read(call(x=text), tools=[tool("put", parameters)])
    assert repr(reply) == repr({"calls": [("put", {"x": value})]})


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("strict", [False, True])
def test_parameters_that_are_a_union_or_an_intersection(choice, strict):
    either = {"type": "object", "oneOf": [by("id", code=NUMBER), by("post", code=TEXT)]}
    both = {"allOf": [{"properties": {"by": TEXT}}, {"properties": {"code": TEXT}}]}
    cases = [(either, "id", 10115), (either, "post", "10115"), (both, "x", "10115")]
    for parameters, kind, code in cases:
        fields = {"tools": [tool("put", parameters, strict=strict)], "tool_choice": choice}
        call = xml(by=kind, code=code)
        assert chat("qwen xml").read(call, **fields)["calls"][0][1] == {"by": kind, "code": code}
        assert choice == "auto" or chat("qwen xml").allows(call, **fields)

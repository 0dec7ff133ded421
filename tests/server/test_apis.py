"""Anthropic's Messages and OpenAI's Responses, through the official clients."""

import json
import threading
from unittest.mock import patch

import pytest

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("llguidance")

from pydantic import BaseModel, TypeAdapter  # noqa: E402

from kvstream_torch._server.apis import reply  # noqa: E402
from tests.cli.serving import at_each_pass  # noqa: E402
from tests.server.scripted import CONTEXT, orders_of, saying, serving_qwen  # noqa: E402

pytestmark = [
    pytest.mark.xdist_group("apis"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client's word on /v1/completions
]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
OSLO = {"city": "Oslo"}
USER = {"role": "user", "content": "Hi"}
ANTHROPIC_TOOL = {"name": "sky", "description": "Looks up.", "input_schema": CITY}
FUNCTION = {"name": "sky", "description": "Looks up.", "parameters": CITY}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
SCREENSHOT = "iVBORw0KGgo+/A" * 200_000  # more than a body's text may be


def call(name="sky", arguments=OSLO):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ANSWER = f"<think>Hm é</think>Wait{call()}{call(arguments={})}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving_qwen(tmp_path_factory.mktemp("qwen"), "--api-key", "secret") as served:
        yield served


@pytest.fixture(scope="module")
def claude(served):
    with anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{served.port}",
        api_key="secret",
        max_retries=0,
        timeout=120,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


def asking(*messages, **fields):
    return {"model": "tiny", "max_tokens": 200, "messages": messages or [USER]} | fields


def respond(served, given="Hi", **fields):
    fields = {"model": "tiny", "max_output_tokens": 200} | fields
    return served.client.responses.create(input=given, **fields)


def post(served, path, body):
    status, text, _ = served.raw(body, path, x_api_key="secret")
    if not body.get("stream") or status != 200:
        return status, json.loads(text)
    events = [each.split("\n") for each in text.decode().split("\n\n")[:-1]]
    found = [json.loads(data.removeprefix("data: ")) for _, data in events]
    assert [name for name, _ in events] == [f"event: {each['type']}" for each in found]
    return status, found


def prompt_of(served, ask):
    with orders_of(served) as orders, saying(served, ""):
        ask()
    return served.worker.tokenizer.decode(orders[0].prompts[0].tokens)


def test_a_message_has_the_same_blocks_whole_or_streamed(served, claude):
    request = asking(tools=[ANTHROPIC_TOOL], thinking={"type": "adaptive"})
    with saying(served, ANSWER):
        whole = claude.messages.create(**request)
        with claude.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
    prompt = claude.messages.count_tokens(
        **{k: v for k, v in request.items() if k != "max_tokens"}
    ).input_tokens
    for message in (whole, streamed):
        thinking, text, first, second = message.content
        assert (thinking.thinking, text.text) == ("Hm é", "Wait") and thinking.signature
        assert (first.name, first.input, second.input) == ("sky", OSLO, {})
        assert first.id != second.id and message.stop_reason == "tool_use"
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == prompt
    assert streamed.usage.cache_read_input_tokens == prompt - 1
    assert streamed.usage.output_tokens == len(served.worker.tokenizer.encode(ANSWER)) + 1


def test_a_response_has_the_same_items_whole_or_streamed(served):
    request = {"tools": [RESPONSES_TOOL], "reasoning": {"summary": "auto"}}
    with saying(served, ANSWER):
        whole = respond(served, **request)
        with served.client.responses.stream(model="tiny", input="Hi", **request) as stream:
            events, streamed = list(stream), stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, first, second = response.output
        assert reasoning.content[0].text == reasoning.summary[0].text == "Hm é"
        assert (response.output_text, response.status) == ("Wait", "completed")
        assert (first.name, json.loads(first.arguments), second.arguments) == ("sky", OSLO, "{}")
        assert response.usage.output_tokens_details.reasoning_tokens >= len("Hm é")
    assert streamed.usage.input_tokens_details.cached_tokens == streamed.usage.input_tokens - 1
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind, text in (("output_text", "Wait"), ("reasoning_summary_text", "Hm é")):
        assert "".join(e.delta for e in events if e.type == f"response.{kind}.delta") == text


def test_every_event_has_all_that_the_clients_types_require(served):
    kinds = {
        "/v1/messages": (anthropic.types.RawMessageStreamEvent, asking(tools=[ANTHROPIC_TOOL])),
        "/v1/responses": (
            openai.types.responses.ResponseStreamEvent,
            {"input": "Hi", "tools": [RESPONSES_TOOL], "reasoning": {"summary": "auto"}},
        ),
    }
    for path, (kind, body) in kinds.items():
        with saying(served, f"<think>a</think>b{call()}"):
            _, events = post(served, path, body | {"stream": True})
        assert len(TypeAdapter(list[kind]).validate_python(events)) > 10


def test_one_conversation_is_one_prompt_in_all_three_protocols(served, claude):
    function = {"name": "sky", "arguments": json.dumps(OSLO)}
    chat = [
        {"role": "system", "content": "Be brief"},
        USER,
        {"role": "assistant", "content": "Wait", "reasoning_content": "Hm"}
        | {"tool_calls": [{"id": "c1", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
        {"role": "user", "content": "And?"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "text", "text": "Wait"},
        {"type": "tool_use", "id": "c1", "name": "sky", "input": OSLO},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": "rain"},
        {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}},
    ]
    system = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: 1;", "Be brief")]
    turns = USER, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}
    items = [
        USER,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
        {"type": "function_call", "call_id": "c1", **function},
        {"type": "function_call_output", "call_id": "c1", "output": "rain"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "And?"}]},
    ]
    with saying(served, ""):
        size = served.chat(chat, tools=[{"type": "function", "function": FUNCTION}]).usage
        message = claude.messages.create(**asking(*turns, system=system, tools=[ANTHROPIC_TOOL]))
        response = respond(served, items, instructions="Be brief", tools=[RESPONSES_TOOL])
    reused = (
        message.usage.cache_read_input_tokens,
        response.usage.input_tokens_details.cached_tokens,
    )
    assert reused == (size.prompt_tokens - 1,) * 2
    assert (message.usage.input_tokens, response.usage.input_tokens) == (1, size.prompt_tokens)
    counted = served.client.responses.input_tokens.count(
        input=items, instructions="Be brief", tools=[RESPONSES_TOOL]
    )
    assert counted.input_tokens == size.prompt_tokens


def test_a_reply_can_be_sent_back_with_a_screenshot_as_its_result(served, claude):
    with saying(served, f"<think>Hm</think>{call()}"):
        message = claude.messages.create(**asking(tools=[ANTHROPIC_TOOL]))
        response = respond(served, tools=[RESPONSES_TOOL])
    source = {"type": "base64", "media_type": "image/png", "data": SCREENSHOT}
    content = [{"type": "text", "text": "rain"}, {"type": "image", "source": source}]
    result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": content}
    turns = {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{SCREENSHOT}"}
    output = {"type": "function_call_output", "call_id": response.output[1].call_id}
    items = [*response.output, output | {"output": [{"type": "input_text", "text": "rain"}, image]}]
    for ask in (
        lambda: claude.messages.create(**asking(USER, *turns)),
        lambda: respond(served, [USER, *items]),
    ):
        prompt, words = prompt_of(served, ask), ["Hi", "Hm", "Oslo", "rain", "image"]
        assert sorted(words, key=prompt.index) == words


def test_documents_failures_and_later_system_messages_reach_the_model(served, claude):
    document = {"type": "document", "title": "Menu", "source": {"type": "text", "data": "Soup"}}
    found = {"type": "search_result", "source": "web", "title": "Tea", "content": "Green"}
    result = {"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": [found]}
    turns = [
        {"role": "user", "content": [document]},
        {"role": "system", "content": "Later"},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [result]},
    ]
    prompt = prompt_of(served, lambda: claude.messages.create(**asking(*turns)))
    words = ["Menu", "Soup", "Later", "Error", "Tea", "Green"]
    assert sorted(words, key=prompt.index) == words


def test_namespaces_and_custom_tools_come_back_as_they_were_offered(served):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "***"'}
    tools = [
        {"type": "namespace", "name": "maps", "description": "Places.", "tools": [RESPONSES_TOOL]},
        {"type": "custom", "name": "patch", "format": grammar},
    ]
    with saying(served, call("maps.sky") + call("patch", {"input": "a\nb"})):
        function, custom = respond(served, tools=tools).output
    assert (function.type, function.namespace, function.name) == ("function_call", "maps", "sky")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    items = [
        {"type": "function_call_output", "call_id": function.call_id, "output": "rain"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"},
    ]
    prompt = prompt_of(
        served, lambda: respond(served, [USER, function, custom, *items], tools=tools)
    )
    assert prompt.count("maps.sky") == 2
    assert all(text in prompt for text in ("Places.", "***", '{"input": "a\\nb"}', "done"))


def test_a_deferred_tool_is_described_where_it_is_found_so_the_prefix_stays(served, claude):
    search, later = {"name": "find", "input_schema": {}}, ANTHROPIC_TOOL | {"defer_loading": True}
    use = {"type": "tool_use", "id": "c", "name": "find", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "sky"}] * 2
    result = {"type": "tool_result", "tool_use_id": "c", "content": found}
    turns = USER, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}

    def prompt(*turns, tools):
        return prompt_of(served, lambda: claude.messages.create(**asking(*turns, tools=tools)))

    first, second = prompt(tools=[search]), prompt(*turns, tools=[search, later])
    assert second.startswith(first[: first.index("Hi")]) and second.count("Looks up.") == 1
    assert "Looks up." in prompt(tools=[search, later, {"type": "tool_search_tool_bm25"}])
    with saying(served, call()):
        assert (
            claude.messages.create(**asking(*turns, tools=[search, later])).content[0].input == OSLO
        )


def test_hosted_tools_and_unknown_fields_are_logged_once(served, claude, capsys):
    for _ in range(2):
        hosted = {"type": "web_search_20250305", "name": "web_search"}
        first = prompt_of(served, lambda h=hosted: claude.messages.create(**asking(tools=[h])))
        fields = {"tools": [{"type": "web_search"}], "store": False, "extra_body": {"novelty": 1}}
        assert "search" not in first + prompt_of(served, lambda f=fields: respond(served, **f))
    log = capsys.readouterr().err
    counts = [log.count(f"'{name}'") for name in (hosted["type"], "web_search", "novelty", "store")]
    assert counts == [1, 1, 1, 0]


def test_why_an_answer_ended(served, claude):
    nearly_full = {"role": "user", "content": "x" * (CONTEXT - 25)}
    with saying(served, "one two three"):
        for fields, expected in (
            ({}, ("end_turn", None, "one two three")),
            ({"stop_sequences": ["four", " two"]}, ("stop_sequence", " two", "one")),
            ({"max_tokens": 3}, ("max_tokens", None, "one")),
            ({"messages": [nearly_full]}, ("model_context_window_exceeded", None, "one tw")),
        ):
            message = claude.messages.create(**asking(**fields))
            assert (message.stop_reason, message.stop_sequence, message.content[0].text) == expected
        *_, last = respond(served, max_output_tokens=3, stream=True)
    assert (last.type, last.response.output_text) == ("response.incomplete", "one")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_forced_tools_and_schemas_are_enforced(served, claude):
    class Verdict(BaseModel):
        sure: bool

    closed = {"properties": {}, "additionalProperties": False, "type": "object"}
    tools = [ANTHROPIC_TOOL, {"name": "now", "input_schema": closed}]
    functions = [RESPONSES_TOOL, {"type": "function", "name": "now", "parameters": closed}]
    only_now = {"type": "allowed_tools", "mode": "required", "tools": functions[1:]}
    with saying(served, call()):
        choice = {"type": "tool", "name": "now"}
        (use,) = claude.messages.create(**asking(tools=tools, tool_choice=choice)).content[-1:]
        assert use.name == "now"
        for choice in ({"type": "function", "name": "now"}, only_now):
            fields = {"tool_choice": choice, "parallel_tool_calls": False}
            assert respond(served, tools=functions, **fields).output[-1].name == "now"
    with saying(served, call() * 2):
        choice = {"type": "any", "disable_parallel_tool_use": True}
        assert len(claude.messages.create(**asking(tools=tools, tool_choice=choice)).content) == 1
    with saying(served, '{"sure": 7}'):
        message = claude.messages.parse(**asking(), output_format=Verdict)
        response = served.client.responses.parse(model="tiny", input="Hi", text_format=Verdict)
    assert type(message.parsed_output.sure) is type(response.output_parsed.sure) is bool


def test_a_message_thinks_only_when_asked_and_effort_reaches_the_template(served, claude):
    asked = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
    with orders_of(served) as orders, saying(served, ""):
        claude.messages.create(**asking())
        claude.messages.create(**asking(**asked))
        respond(served, reasoning={"effort": "low"})
    found = [(each.request.chat_template_kwargs, each.request.reasoning_effort) for each in orders]
    assert found == [
        ({"enable_thinking": False}, None),
        ({"enable_thinking": True}, "max"),
        (None, "low"),
    ]


def test_each_stream_is_kept_alive_by_the_event_that_its_clients_heed(served, monkeypatch):
    monkeypatch.setattr(reply, "_KEEP_ALIVE_SECONDS", 0.01)
    for path, body, event in (
        ("/v1/messages", asking(), b"ping"),
        ("/v1/responses", {"input": "Hi"}, b"response.in_progress"),
    ):
        go = threading.Event()
        with at_each_pass(served, lambda _, go=go: go.wait(60) and None), saying(served, ""):
            connection = served.send(body | {"stream": True}, path, x_api_key="secret")
            events = connection.getresponse()
            names = [events.readline() for _ in range(12)][3::3]
            go.set()
            events.read()
            connection.close()
        assert names == [b"event: " + event + b"\n"] * 3


def test_a_failure_in_a_stream_is_its_last_event(served, claude):
    def fail(_):
        raise ValueError("a broken layer")

    with at_each_pass(served, fail):
        with pytest.raises(anthropic.APIStatusError, match="a broken layer"):
            list(claude.messages.create(**asking(), stream=True))
        *_, last = respond(served, stream=True)
    assert last.type == "response.failed" and "a broken layer" in last.response.error.message


def with_block(role="user", **block):
    return asking({"role": role, "content": [block]})


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({}, 400, "messages: Field required"),
        (asking(model="other"), 404, "--alias"),
        (
            asking({"role": "user", "content": "x" * CONTEXT}),
            400,
            "prompt is too long: 2067 tokens",
        ),
        (asking({"role": "user", "content": [5]}), 400, "messages[0].content[0]"),
        (with_block(type="text"), 400, "messages[0].content[0].text"),
        (with_block(type="tool_use", id="a", name="f", input={}), 400, "the type 'tool_use'"),
        (with_block(type=["text"]), 400, "cannot read the type"),
        (with_block(type="image", source={}), 400, "image"),
        (with_block("assistant", type="tool_use", id="a", name="f"), 400, "content[0].input"),
        (asking(tools=[{"name": "f"}]), 400, "tools[0].input_schema"),
        (asking(tool_choice={"type": "tool"}), 400, "tool_choice.name"),
        (asking(stop_sequences=["a"] * 65), 400, "stop"),
        (asking(system=" " * 2**21), 413, "send less"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_message_is_refused_in_anthropics_form(served, body, status, words):
    kinds = {400: "invalid_request_error", 404: "not_found_error", 413: "request_too_large"}
    got, refusal = post(served, "/v1/messages?beta=true", body)
    assert (got, refusal["type"], refusal["error"]["type"]) == (status, "error", kinds[status])
    assert words in refusal["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "the whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "store: false"),
        ({"input": [{"id": "a"}]}, "input[0]", "store: false"),
        ({"background": True}, "background", "stream it"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"type": "dance"}]}, "input[0]", "'dance'"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role", "'user'"),
        ({"input": "x" * CONTEXT}, "input", "maximum context length"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tool_choice": "some"}, "tool_choice", "'auto'"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "'function'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "missing"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_for_a_response_is_refused(served, fields, param, words):
    status, refusal = post(served, "/v1/responses", {"input": "Hi"} | fields)
    assert (status, refusal["error"]["param"]) == (400, param)
    assert words in refusal["error"]["message"]


def test_anthropics_client_lists_models_and_is_told_what_it_has_wrong(served, claude):
    assert next(iter(claude.models.list())).max_input_tokens == CONTEXT
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.NotFoundError, match="adds /v1 itself"):
        claude.with_options(base_url=served.client.base_url).messages.create(**asking())


def test_a_huge_prompt_is_refused_or_counted_without_being_tokenised(served, claude):
    tokenizer, huge = served.worker.tokenizer, "x" * 10**6
    message = {"role": "user", "content": huge}
    encoding = patch.object(type(tokenizer), "_encode_plus", autospec=True)
    encode = type(tokenizer)._encode_plus
    with encoding as calls:
        calls.side_effect = encode
        for ask in (served.chat, served.complete, lambda text: respond(served, text)):
            with pytest.raises(openai.BadRequestError, match="prompt is too long"):
                ask(huge)
        counted = claude.messages.count_tokens(model="tiny", messages=[message]).input_tokens
    assert counted == pytest.approx(len(huge), rel=0.01)
    assert len(huge) / 20 < sum(len(str(each)) for each in calls.call_args_list) < len(huge) / 4

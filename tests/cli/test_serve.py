import json
import socket
import threading

import pytest
import torch
import transformers

from kvstream_torch._cli import serve
from kvstream_torch._cli.models import Checkpoint
from tests.cli.running import error_of

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
pytest.importorskip("llguidance")

from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from kvstream_torch._run import engine  # noqa: E402
from kvstream_torch._server.apis import reply as any_reply  # noqa: E402
from tests.cli.serving import at_each_pass, serving, wait_until  # noqa: E402
from tests.server.families import TOOLS  # noqa: E402

pytestmark = [
    pytest.mark.xdist_group("serve"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client's word on /v1/completions
]


@pytest.fixture(scope="module")
def served(folder):
    flags = ("--parallel", 2, "--max-queue", 1, "--prefill-chunk", 128, "--kv", "fp16")
    with serving(folder, *flags) as served:
        yield served


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def own_answer(folder, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def answer(text, tokens=12):
        ids = tokenizer(text, return_tensors="pt").input_ids
        output = model.generate(ids, max_new_tokens=tokens, do_sample=False)
        return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    return answer


def dictating(served, tokenizer, text):
    ids = iter(tokenizer.encode(text) + [0] * 100)
    return at_each_pass(served, lambda out: out.index_fill(2, torch.tensor(next(ids)), 1e4))


def test_the_answers_are_the_models_own(served, own_answer):
    assert [model.id for model in served.client.models.list()] == [served.name]
    assert served.client.models.retrieve(served.name).max_model_len == 4096
    reply = served.chat("Hello")
    assert reply.choices[0].message.content == own_answer("<user>Hello\n<assistant>")
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 23 + 12)
    for prompt in ("Once", ["Once"], served.worker.tokenizer.encode("Once")):
        assert served.complete(prompt).choices[0].text == own_answer("Once", 16)


def test_a_stream_has_the_same_text_and_ends_with_its_usage(served):
    *chunks, last = served.chat("Hello", stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == served.say("Hello")
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    pieces = [chunk.choices[0].text for chunk in served.complete("Once", stream=True)]
    assert "".join(pieces) == served.complete("Once").choices[0].text


def test_what_real_clients_send(served, own_answer):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "user", "content": parts},
    ]
    idle = {"n": 1, "logprobs": False, "tools": [], "stop": None, "seed": None, "user": "me"}
    idle |= {"response_format": {"type": "text"}, "top_p": 1, "presence_penalty": 0, "audio": None}
    idle |= {"store": True, "prompt_cache_retention": "24h", "extra_body": {"cache_prompt": True}}
    text = served.say(messages, max_tokens=None, max_completion_tokens=5, logit_bias={}, **idle)
    assert text == own_answer("<system>Be brief\n<assistant>\n<user>One\ntwo\n<assistant>", 5)


def test_stop_strings_and_characters_that_span_tokens(served, tokenizer):
    for stream in (False, True):
        with dictating(served, tokenizer, "né 😀 END? ÉND! more"):
            reply = served.chat("Hi", stop=["END!", "ÉND!"], max_tokens=40, stream=stream)
            choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        texts = [(c.delta if stream else c.message).content or "" for c in choices]
        assert ("".join(texts), choices[-1].finish_reason) == ("né 😀 END? ", "stop")


def test_the_models_end_token_is_a_stop(served, tokenizer, monkeypatch):
    monkeypatch.setattr(served.model.generation_config, "eos_token_id", [0])
    with dictating(served, tokenizer, "ok"):
        (choice,) = served.chat("Hi", max_tokens=None).choices
    assert (choice.message.content, choice.finish_reason) == ("ok", "stop")


def test_sampling_fields(served, tokenizer):
    greedy = served.say("Hello")
    first, again, other = (served.say("Hello", temperature=2, seed=s) for s in (1, 1, 2**64 - 1))
    assert first == again != other
    for narrow in ({"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-300}):
        assert served.say("Hello", temperature=2, extra_body=narrow) == greedy
    a, b = tokenizer.encode("ab")
    with at_each_pass(served, torch.zeros_like):
        bias = {"max_tokens": 5, "logit_bias": {str(a): 50, str(b): 48.5}}
        assert served.say("ab", **bias) == "aaaaa"
        assert served.say("ab", presence_penalty=2, **bias) == "abaaa"
        assert served.say("ab", frequency_penalty=1, **bias) == "aabab"


def test_a_second_question_reuses_the_document(served, document):
    text = document.read_text("utf-8")
    usages = [served.chat(f"{text}{question}").usage for question in ("Why?", "How?")]
    first, second = (usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert first <= len("<user>") and second == len(f"<user>{text}".encode())


def test_each_choice_is_what_it_would_be_alone(served):
    prompts, drawn = ["Once", "Twice"], {"temperature": 2, "max_tokens": 5}
    reply = served.complete(prompts, n=2, seed=7, **drawn)
    alone = [served.complete(p, seed=s, **drawn).choices[0].text for p in prompts for s in (7, 8)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 20)
    with served.client.chat.completions.stream(model=served.name, n=3, **chat_with(), **drawn) as s:
        choices = s.until_done().current_completion_snapshot.choices
    assert [choice.finish_reason for choice in choices] == ["length"] * 3


def test_a_prompt_is_scored_as_the_model_scores_it_even_when_it_is_cached(
    served, folder, tokenizer
):
    text = "né, " * 70
    ids = torch.tensor(tokenizer.encode(text))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model(ids[None]).logits[0].log_softmax(1)
    served.complete(text, max_tokens=1)
    (choice,) = served.complete(text, echo=True, max_tokens=0, logprobs=1).choices
    found = choice.logprobs
    assert (choice.text, found.token_logprobs[0], found.top_logprobs[0]) == (text, None, None)
    own = expected[:-1].gather(1, ids[1:, None])[:, 0].tolist()
    assert found.token_logprobs[1:] == pytest.approx(own, abs=0.05)
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    assert best == pytest.approx(expected[:-1].amax(1).tolist(), abs=0.05)
    assert found.tokens[:4] == ["n", r"bytes:\xc3", r"bytes:\xa9", ","]
    assert found.text_offset[:5] == [0, 1, 1, 2, 3]
    (longer,) = served.complete([ids.tolist()], echo=True, max_tokens=1, logprobs=0).choices
    assert longer.text.startswith(text) and longer.logprobs.text_offset[-1] == len(text)
    assert longer.logprobs.token_logprobs[-1] == pytest.approx(expected[-1].max().item(), abs=0.05)
    assert served.complete("a", echo=True, max_tokens=0, logprobs=0).choices[0].logprobs.tokens == [
        "a"
    ]


def test_a_chats_logprobs_spell_its_answer_whole_or_streamed(served):
    asked = {"logprobs": True, "top_logprobs": 2}
    (choice,) = served.chat("Hello", **asked).choices
    entries = choice.logprobs.content
    spelled = bytes(byte for entry in entries for byte in entry.bytes)
    assert spelled.decode(errors="replace") == choice.message.content
    assert all(e.logprob == e.top_logprobs[0].logprob > e.top_logprobs[1].logprob for e in entries)
    chunks = served.chat("Hello", stream=True, **asked)
    streamed = [entry.token for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert streamed == [entry.token for entry in entries]


def test_even_a_random_model_follows_a_schema(served):
    properties = {"sure": {"type": "boolean"}, "kind": {"enum": ["a", "b"]}}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    wanted = {"name": "x", "schema": schema | {"type": "object"}, "strict": True}
    fields = {"response_format": {"type": "json_schema", "json_schema": wanted}, "max_tokens": 400}
    for choice in served.chat("Hi", n=3, temperature=1, seed=0, **fields).choices:
        value = json.loads(choice.message.content)
        assert type(value["sure"]) is bool and value["kind"] in ("a", "b")
        assert choice.finish_reason == "stop"


def metrics(served):
    families = text_string_to_metric_families(served.raw(None, "/metrics", "GET")[1].decode())
    return {family.name.removeprefix("kvstream_"): family.samples[0].value for family in families}


def test_requests_share_passes_and_a_new_document(served):
    before, go = metrics(served), threading.Event()
    bodies = ({"prompt": "shared " * 100 + end, "max_tokens": 30, "temperature": 0} for end in "ab")
    with at_each_pass(served, lambda logits: go.wait(60) and None):
        connections = list(map(served.send, bodies))
        wait_until(lambda: sum(len(each.choices) for each in list(served.worker.bookings)) == 2)
        go.set()
        assert [connection.getresponse().status for connection in connections] == [200, 200]
    grown = {name: value - before[name] for name, value in metrics(served).items()}
    assert (grown["generated_tokens"], grown["prompt_tokens"]) == (60, 1402)
    assert grown["passes"] < 45 and grown["reused_tokens"] >= 640
    for connection in connections:
        connection.close()


@pytest.mark.parametrize("flags", [(), ("--no-drafts",)])
def test_drafts_are_counted_and_can_be_turned_off(folder, tokenizer, flags):
    with serving(folder, "--kv", "fp16", *flags) as served:
        always_a = {str(tokenizer.encode("a")[0]): 100}
        assert served.say("a" * 40, logit_bias=always_a, max_tokens=40) == "a" * 40
        counts = metrics(served)
    if flags:
        assert (counts["drafted_tokens"], counts["passes"]) == (0, 40)
    else:
        assert counts["drafted_tokens"] >= counts["accepted_tokens"] == 40 - counts["passes"] > 10


def test_one_refusal_names_every_field(served):
    def message(body):
        return json.loads(served.raw(body, "/v1/chat/completions")[1])["error"]["message"]

    text = message(chat_with(weight=1) | {"mirostat": 2, "stream_options": {"often": True}})
    assert all(name in text for name in ("messages[0].weight", "mirostat", "stream_options.often"))
    text = message(chat_with() | {"mirostat": 2, "top_p": 7, "stream": 1})
    assert all(name in text for name in ("mirostat", "top_p", "stream"))


def chat_with(**message):
    return {"messages": [{"role": "user", "content": "Hi"} | message]}


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        (b"{", 400, None),
        (b"[]", 400, None),
        (b"\xff", 400, None),
        (b"[" * 10**5, 400, None),
        (b'{"prompt": "\\ud800"}', 400, None),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ({}, 400, "prompt"),
        ({"prompt": ""}, 400, "prompt"),
        ({"prompt": ["a", ""]}, 400, "prompt"),
        ({"prompt": [[5], [5, "a"]]}, 400, "prompt[1][1]"),
        ({"prompt": ["a"] * 9, "n": 128}, 400, "prompt"),
        ({"prompt": "a" * 2000, "n": 128, "echo": True, "logprobs": 20}, 400, "echo"),
        ({"prompt": [5, 257]}, 400, "prompt"),
        ({"prompt": "x" * 4096}, 400, "prompt"),
        ({"prompt": "a", "model": "other"}, 404, "model"),
        ({"prompt": "a", "max_tokens": -1}, 400, "max_tokens"),
        ({"prompt": "a", "stream": "yes"}, 400, "stream"),
        ({"prompt": "a", "stop": [1]}, 400, "stop[0]"),
        ({"prompt": "a", "stop": ["a"] * 65}, 400, "stop"),
        ({"prompt": "a", "logit_bias": {"-1": 1}}, 400, "logit_bias"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of"),
        ({"prompt": "a", "logprobs": 21}, 400, "logprobs"),
        ({"prompt": "a", "mirostat": 2}, 400, "mirostat"),
        ({"messages": []}, 400, "messages"),
        (chat_with(role="robot"), 400, "messages[0].role"),
        (chat_with(role="tool"), 400, "messages"),
        (chat_with() | {"max_tokens": 0}, 400, "max_tokens"),
        (chat_with() | {"top_logprobs": 2}, 400, "top_logprobs"),
        (chat_with() | {"tool_choice": "required"}, 400, "tool_choice"),
        (chat_with() | {"tool_choice": {"type": "function"}}, 400, "tool_choice.function"),
        (chat_with(content=None), 400, "messages[0].content"),
        (chat_with(content=[{"type": "image_url", "image_url": {}}]), 400, "messages[0].content"),
        (chat_with() | {"tools": [{"type": "function"}]}, 400, "tools[0].function"),
        (chat_with() | {"tools": TOOLS}, 400, "tools"),
        (chat_with() | {"response_format": {"type": "xml"}}, 400, "response_format.type"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_refused_in_openais_form(served, body, status, param):
    path = "/v1/chat/completions" if "messages" in str(body) else "/v1/completions"
    got, reply, _ = served.raw(body, path)
    error = json.loads(reply)["error"]
    assert (got, error["param"], error["type"]) == (status, param, "invalid_request_error")


def test_an_oversized_body_and_an_unknown_route(served):
    assert served.raw(None, Content_Length=str(2**40))[0] == 413  # without waiting for it
    assert served.raw(iter([b" " * 2**16] * 18))[0] == 413
    for path, method, status in (("/docs", "GET", 404), ("/v1/completions", "GET", 405)):
        got, reply, _ = served.raw(None, path, method)
        assert got == status and "/v1/models" in json.loads(reply)["error"]["message"]


def test_the_chat_templates_own_refusal_is_passed_on(served, monkeypatch):
    monkeypatch.setattr(served.worker.tokenizer, "chat_template", "{{ raise_exception('No!') }}")
    with pytest.raises(openai.BadRequestError, match="No!"):
        served.chat("Hi")


def test_a_failed_request_leaves_the_server_working(served):
    def fail(logits):
        raise MemoryError("no room")

    expected = served.say("Hello")
    with at_each_pass(served, fail):
        with pytest.raises(openai.InternalServerError, match="no room") as refusal:
            served.chat("Hello")
        assert refusal.value.response.headers["x-should-retry"] == "false"
        with pytest.raises(openai.APIError, match="no room"):
            list(served.chat("Hello", stream=True))
    assert served.say("Hello") == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("passes", [3, 12], ids=["prefill", "decoding"])
def test_a_client_that_leaves_stops_its_job_and_what_was_read_is_kept(served, stream, passes):
    prompt, seen, bookings = f"{passes} {stream} ".ljust(1000, "x"), [], served.worker.bookings

    def leave(logits):
        seen.append(None)
        if len(seen) == passes:
            sent.wait()
            (booking,) = bookings
            connection.close()
            wait_until(lambda: booking.choices[0].generation.cancelled)

    sent = threading.Event()
    with at_each_pass(served, leave):
        connection = served.send({"prompt": prompt, "max_tokens": 3000, "stream": stream})
        sent.set()
        wait_until(lambda: len(seen) >= passes and not served.worker.engine.counters().running)
    assert len(seen) == passes
    cached = served.complete(prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens
    assert cached >= min(128 * passes, 999)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_retry_that_comes_before_its_client_is_seen_to_leave_reads_only_the_rest(
    served, path, stream
):
    text, seen, bookings = f"{path} {stream} ".ljust(1000, "x"), [], served.worker.bookings
    body = {"input": text, "max_output_tokens": 1}
    if path == "/v1/messages":
        body = chat_with(content=text) | {"max_tokens": 1}
    sent, retries = threading.Event(), []

    def give_up(logits):
        seen.append(None)
        if len(seen) == 3:
            sent.wait()
            retries.append(served.send(body, path))
            wait_until(lambda: sum(len(each.choices) for each in list(bookings)) == 2)
        if len(seen) == 5:
            first.close()
            wait_until(lambda: len(bookings) == 1)

    with at_each_pass(served, give_up):
        first = served.send(body | {"stream": stream}, path)
        sent.set()
        wait_until(lambda: retries)
        usage = json.load(retries[0].getresponse())["usage"]
    retries[0].close()
    reused = usage.get("cache_read_input_tokens") or usage["input_tokens_details"]["cached_tokens"]
    assert reused >= 5 * 128 and len(seen) <= 9


def test_requests_queue_up_to_the_limit_and_are_kept_alive(served, monkeypatch):
    monkeypatch.setattr(any_reply, "_KEEP_ALIVE_SECONDS", 0.01)
    go, bookings, body = threading.Event(), served.worker.bookings, {"prompt": "a", "max_tokens": 2}
    with at_each_pass(served, lambda logits: go.wait(60) and None):
        running, other, leaving = (served.send(body) for _ in range(3))
        wait_until(lambda: len(bookings) == 3)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.complete("a")
        assert served.raw(b"{")[0] == 400 and served.client.models.list().data
        leaving.close()
        wait_until(lambda: len(bookings) == 2)
        waiting = served.send(body | {"stream": True})
        events = waiting.getresponse()
        assert events.readline() == b": working\n"
        go.set()
        assert running.getresponse().status == 200 and events.read().endswith(b"data: [DONE]\n\n")
        assert other.getresponse().status == 200
    running.close()
    other.close()
    waiting.close()


def test_pages_in_a_browser_are_kept_out(served):
    body = {"prompt": "a", "max_tokens": 1}
    assert served.raw(body, Host="localhost:8000")[0] == 200
    assert served.raw(body, Origin="https://page.example", Content_Type="text/plain")[0] == 403
    for host in ("page.example:8000", "localhost.page.example", "127.0.0.1.page.example"):
        assert served.raw(None, "/v1/models", "GET", Host=host)[0] == 403


def test_a_key_an_origin_a_context_and_a_restart(folder, tmp_path):
    page, key = "http://localhost:3000", "Bearer secret"
    flags = ("--api-key", "secret", "--allow-origin", page, "--context", 400, "--alias", "gpt")
    for cached in (0, 389):
        with serving(folder, *flags, "--reuse-dir", tmp_path / "kept") as served:
            usage = served.complete("x" * 390, max_tokens=100).usage
            assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (400, cached)
            assert [model.id for model in served.client.models.list()] == ["gpt", served.name]
            assert served.complete("a", model="gpt", max_tokens=1).model == "gpt"
            assert [served.raw(None, path, "GET")[0] for path in ("/health", "/metrics")] == [
                200,
                401,
            ]
            models = None, "/v1/models", "GET"
            for wrong in ({}, {"Authorization": "Bearer sécret"}, {"Authorization": "secret"}):
                assert served.raw(*models, **wrong)[0] == 401
            assert served.raw(*models, Authorization=key, Origin="null")[0] == 403
            status, _, headers = served.raw(*models, Authorization=key, Origin=page, Host="box")
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, page)
            asks = {"Origin": page, "Access_Control_Request_Method": "POST"}
            assert served.raw(None, method="OPTIONS", **asks)[0] == 200


def test_the_server_ends_once_its_device_has_failed(folder, monkeypatch):
    def fail(_):
        raise RuntimeError("an illegal memory access")

    with pytest.raises(engine.DeviceError), serving(folder) as served:
        monkeypatch.setattr(engine, "synchronize", fail)
        with at_each_pass(served, fail), pytest.raises(openai.InternalServerError, match="illegal"):
            served.chat("Hi")
        wait_until(lambda: not served.server.servers[0].is_serving())


def test_what_cannot_start_is_refused_before_the_model_loads(folder, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load")
    command = ("serve", "--model", folder, "--device", "cpu", "--port", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in error_of(*command, "--port", taken.getsockname()[1])
    assert "API key" in error_of(*command, "--api-key", "")
    assert "folder" in error_of(*command, "--reuse-dir", __file__)
    monkeypatch.setattr(serve, "find_spec", lambda name: None)
    assert "kvstream-torch[serve]" in error_of(*command)

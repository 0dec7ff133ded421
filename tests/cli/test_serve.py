import json
import socket
import threading
from contextlib import contextmanager

import pytest
import torch
import transformers

from kvstream_torch._cli import serve
from kvstream_torch._cli.models import Checkpoint
from tests.cli.running import error_of

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

from kvstream_torch._server import replies  # noqa: E402
from tests.cli.serving import serving, wait_until  # noqa: E402

pytestmark = pytest.mark.xdist_group("serve")


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder, "--max-queue", 1, "--prefill-chunk", 128, "--kv", "fp16") as served:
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


@contextmanager
def at_each_pass(served, action):
    """Calls `action(logits)` after each forward pass of the served model."""
    hook = served.worker.model.lm_head.register_forward_hook(lambda _, __, out: action(out))
    try:
        yield
    finally:
        hook.remove()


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
    monkeypatch.setattr(served.worker.model.generation_config, "eos_token_id", [0])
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
        ({"prompt": ["a", "b"]}, 400, "prompt"),
        ({"prompt": [5, 257]}, 400, "prompt"),
        ({"prompt": "x" * 4096}, 400, "prompt"),
        ({"prompt": "a", "model": "other"}, 404, "model"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "a", "stream": "yes"}, 400, "stream"),
        ({"prompt": "a", "stop": [1]}, 400, "stop[0]"),
        ({"prompt": "a", "stop": ["a"] * 65}, 400, "stop"),
        ({"prompt": "a", "logit_bias": {"-1": 1}}, 400, "logit_bias"),
        ({"prompt": "a", "n": 2}, 400, "n"),
        ({"prompt": "a", "logprobs": 0}, 400, "logprobs"),
        ({"prompt": "a", "mirostat": 2}, 400, "mirostat"),
        ({"messages": []}, 400, "messages"),
        (chat_with(role="tool"), 400, "messages[0].role"),
        (chat_with(content=None), 400, "messages[0].content"),
        (chat_with(content=[{"type": "image_url", "image_url": {}}]), 400, "messages[0].content"),
        (chat_with() | {"tools": [{"type": "function"}]}, 400, "tools"),
        (chat_with() | {"response_format": {"type": "json_object"}}, 400, "response_format"),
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
        with pytest.raises(openai.InternalServerError, match="no room"):
            served.chat("Hello")
        with pytest.raises(openai.APIError, match="no room"):
            list(served.chat("Hello", stream=True))
    assert served.say("Hello") == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("passes", [3, 12], ids=["prefill", "decoding"])
def test_a_client_that_leaves_stops_its_job_and_what_was_read_is_kept(served, stream, passes):
    prompt, seen, jobs = f"{passes} {stream} ".ljust(1000, "x"), [], served.worker._jobs

    def leave(logits):
        seen.append(None)
        if len(seen) == passes:
            sent.wait()
            connection.close()
            wait_until(next(iter(jobs)).answer.cancelled.is_set)

    sent = threading.Event()
    with at_each_pass(served, leave):
        connection = served.send({"prompt": prompt, "max_tokens": 3000, "stream": stream})
        sent.set()
        wait_until(lambda: len(seen) >= passes and not jobs)
    assert len(seen) == passes
    cached = served.complete(prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens
    assert cached >= min(128 * passes, 999)


def test_requests_queue_up_to_the_limit_and_are_kept_alive(served, monkeypatch):
    monkeypatch.setattr(replies, "_KEEP_ALIVE_SECONDS", 0.01)
    go, jobs, body = threading.Event(), served.worker._jobs, {"prompt": "a", "max_tokens": 2}
    with at_each_pass(served, lambda logits: go.wait(60) and None):
        running = served.send(body)
        wait_until(lambda: jobs)
        leaving = served.send(body)
        wait_until(lambda: len(jobs) == 2)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.complete("a")
        assert served.raw(b"{")[0] == 400 and served.client.models.list().data
        leaving.close()
        wait_until(lambda: len(jobs) == 1)
        waiting = served.send(body | {"stream": True})
        events = waiting.getresponse()
        assert events.readline() == b": working\n"
        go.set()
        assert running.getresponse().status == 200 and events.read().endswith(b"data: [DONE]\n\n")
    running.close()
    waiting.close()


def test_pages_in_a_browser_are_kept_out(served):
    body = {"prompt": "a", "max_tokens": 1}
    assert served.raw(body, Host="localhost:8000")[0] == 200
    assert served.raw(body, Origin="https://page.example", Content_Type="text/plain")[0] == 403
    for host in ("page.example:8000", "localhost.page.example", "127.0.0.1.page.example"):
        assert served.raw(None, "/v1/models", "GET", Host=host)[0] == 403


def test_a_key_an_origin_a_context_and_a_restart(folder, tmp_path):
    page, key = "http://localhost:3000", "Bearer secret"
    flags = ("--api-key", "secret", "--allow-origin", page, "--context", 400)
    for cached in (0, 389):
        with serving(folder, *flags, "--reuse-dir", tmp_path / "kept") as served:
            usage = served.complete("x" * 390, max_tokens=100).usage
            assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (400, cached)
            models = None, "/v1/models", "GET"
            for wrong in ({}, {"Authorization": "Bearer sécret"}, {"Authorization": "secret"}):
                assert served.raw(*models, **wrong)[0] == 401
            assert served.raw(*models, Authorization=key, Origin="null")[0] == 403
            status, _, headers = served.raw(*models, Authorization=key, Origin=page, Host="box")
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, page)
            asks = {"Origin": page, "Access_Control_Request_Method": "POST"}
            assert served.raw(None, method="OPTIONS", **asks)[0] == 200


def test_what_cannot_start_is_refused_before_the_model_loads(folder, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load")
    command = ("serve", "--model", folder, "--device", "cpu", "--port", 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in error_of(*command, "--port", taken.getsockname()[1])
    assert "API key" in error_of(*command, "--api-key", "")
    assert "folder" in error_of(*command, "--reuse-dir", __file__)
    monkeypatch.setattr(serve, "find_spec", lambda name: None)
    assert "kvstream-torch[serve]" in error_of(*command)

"""`kvstream serve --engine vllm`, with OpenAI's own client."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import httpx
import openai
import pytest

from tests.hf.models import build
from tests.hf.tokenizer import byte_tokenizer

MODEL, TOKENIZER = "tiny", byte_tokenizer()
TOKENIZER.eos_token = TOKENIZER.pad_token
# JSON may hold any amount of white space, and a random model would never get past it.
TERSE = {str(token): -100 for token in TOKENIZER.encode(" \t\r\n")}
DOCUMENT = " ".join(f"Box {number} holds {number * 37 % 101} apples." for number in range(24))
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = [{"city": "Paris"}, {"city": "Rome"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def client(folder):
    build("llama", vocab_size=len(TOKENIZER), eos_token_id=0).save_pretrained(folder / "model")
    TOKENIZER.save_pretrained(folder / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ours = f"--model {folder}/model --alias {MODEL} --port {port} --parallel 2 "
    ours += "--api-key secret --api-key secret-too "
    ours += "--dtype float32 --context 1024 "
    ours += f"--ram 256m --kv-budget 256 --kv-resident 512 --dump-kv-select {folder}/trace.bin"
    theirs = "--enforce-eager --kv-cache-memory-bytes 300000000 "
    theirs += "--distributed-executor-backend uni "
    theirs += "--enable-auto-tool-choice --tool-call-parser hermes"
    command = [sys.executable, "-m", "kvstream_torch", "serve", "--engine", "vllm"]
    command += [*ours.split(), "--", *theirs.split()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, process_group=0) as server,
    ):
        try:
            while "Application startup complete" not in (printed := (folder / "log").read_text()):
                assert server.poll() is None, printed[-4000:]
                time.sleep(0.5)
            assert "secret" not in printed and f"127.0.0.1:{port}" in printed
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret")
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)


def ask(client, question, **more):
    messages = [{"role": "user", "content": question}]
    create = client.chat.completions.create
    return create(model=MODEL, messages=messages, temperature=0, logit_bias=TERSE, **more)


def send(client, path, key="secret", **body):
    url, method = str(client.base_url.copy_with(path=path)), "POST" if body else "GET"
    return httpx.request(method, url, json=body or None, headers={"x-api-key": key}, timeout=600)


def test_a_tool_call(client):
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
    choice = {"type": "function", "function": {"name": "weather"}}
    reply = ask(client, "Is it raining in Rome?", tools=[tool], tool_choice=choice, max_tokens=99)
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) in CITIES


def test_a_schema(client):
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = ask(client, "What is the capital of France?", response_format=format, max_tokens=30)
    assert json.loads(reply.choices[0].message.content) in CITIES


def test_cached_tokens_the_pools_counters_and_a_trace(client, folder):
    replies = [ask(client, f"{DOCUMENT} What is in box {box}?", max_tokens=3) for box in (1, 2)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 512]
    found = re.findall(r'^kvstream_(\w+)\{rank="0"\} (.*)', send(client, "/metrics").text, re.M)
    metrics = {name: float(value) for name, value in found}
    assert 0 < metrics["pool_misses_total"] < metrics["pool_lookups_total"]
    assert 0 < metrics["cache_ram_bytes"] < metrics["cache_ram_limit_bytes"] <= 2**28
    assert (folder / "trace.bin").stat().st_size


def test_the_key_is_required(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert send(client, "/invocations", "wrong", model=MODEL, prompt="Hello").status_code == 401
    assert send(client, "/metrics", "secret-too").status_code == 403
    assert send(client, "/health", "wrong").status_code == 200


def test_tenants_share_no_prompt(client):
    def cached(path="/v1/chat/completions", **who):
        messages = [{"role": "user", "content": f"A secret. {DOCUMENT}"}]
        usage = send(client, path, model=MODEL, messages=messages, max_tokens=1, **who).json()[
            "usage"
        ]
        return usage.get("prompt_tokens_details", {}).get("cached_tokens") or usage.get(
            "cache_read_input_tokens", 0
        )

    tenants = [{}, {"key": "secret-too"}, {"user": "a"}, {"safety_identifier": "a"}]
    tenants += [{"cache_salt": "a"}, {"key": "secret-too", "user": "a"}]
    tenants += [{"path": "/invocations", "user": "b"}]
    tenants += [{"path": "/v1/messages", "metadata": {"user_id": "c"}}]
    assert [cached(**who) for who in tenants] == [0] * len(tenants)
    assert [cached(**who) for who in tenants] == [512] * len(tenants)

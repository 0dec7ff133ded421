"""`kvstream serve --engine vllm`, with OpenAI's own client and a real model."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from urllib.request import urlopen

import openai
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = " ".join(f"Box {number} holds {number * 37 % 101} apples." for number in range(60))
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def client(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ours = f"--model {MODEL} --port {port} --api-key secret --dtype float32 --context 1024 "
    ours += f"--ram 256m --kv-budget 256 --kv-resident 256 --dump-kv-select {folder}/trace.bin"
    theirs = "--enforce-eager --kv-cache-memory-bytes 300000000 --max-num-seqs 2 "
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
    return client.chat.completions.create(model=MODEL, messages=messages, temperature=0, **more)


def test_a_tool_call(client):
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    choice = {"type": "function", "function": {"name": "weather"}}
    reply = ask(client, "Is it raining in Rome?", tools=[tool], tool_choice=choice, max_tokens=60)
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Rome"}


def test_a_schema(client):
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = ask(client, "What is the capital of France?", response_format=format, max_tokens=30)
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


def test_cached_tokens_the_pools_counters_and_a_trace(client, folder):
    replies = [ask(client, f"{DOCUMENT} What is in box {box}?", max_tokens=3) for box in (1, 2)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 512]
    with urlopen(str(client.base_url.copy_with(path="/metrics"))) as response:
        found = re.findall(r'^kvstream_(\w+)\{rank="0"\} (.*)', response.read().decode(), re.M)
    metrics = {name: float(value) for name, value in found}
    assert 0 < metrics["pool_misses_total"] < metrics["pool_lookups_total"]
    assert 0 < metrics["cache_ram_bytes"] < metrics["cache_ram_limit_bytes"] <= 2**28
    assert (folder / "trace.bin").stat().st_size


def test_the_key_is_required(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()

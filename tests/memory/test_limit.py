"""A server under a real limit on its memory, whose clients want three times as much."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.helpers import ROOT
from tests.hf.models import build
from tests.hf.tokenizer import byte_tokenizer

CLIENTS, WRITERS, ANSWER = 16, 2, 2000  # the writers' answers outgrow what admission counts
LAYERS, HEADS = 8, 64
TOKEN_BYTES = LAYERS * HEADS * 2 * 32 * 2  # fp16 fills the memory with the least work


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_sixteen_clients_who_want_three_times_the_limit_all_get_their_answers(tmp_path):
    shape = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    shape |= {"num_key_value_heads": HEADS, "vocab_size": 257, "max_position_embeddings": 2**14}
    for part in (build("llama", **shape), byte_tokenizer()):
        part.save_pretrained(tmp_path)
    flags = f"--model {tmp_path} --device cpu --dtype fp32 --port 0 --json".split()
    flags += ["--kv", "fp16", "--kv-budget", "256"]
    command = [sys.executable, "-m", "tests.memory.limited_server", *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            limit, url = int(server.stdout.readline()), json.loads(server.stdout.readline())["url"]
            direct = openai.DefaultHttpxClient(trust_env=False)
            patience = {"max_retries": 0, "timeout": 3600, "http_client": direct}
            client = openai.OpenAI(base_url=url, api_key="none", **patience)
            wanted = 3 * limit // TOKEN_BYTES
            length = (wanted - WRITERS * ANSWER) // (CLIENTS - WRITERS) + 1

            def ask(number):
                prompt, answer = (200, ANSWER) if number < WRITERS else (length, 8)
                ids = torch.randint(3, 256, (prompt,)).tolist()
                fields = {"model": str(tmp_path), "temperature": 0, "max_tokens": answer}
                usage = client.completions.create(prompt=ids, **fields).usage
                assert usage.completion_tokens == answer
                return usage.total_tokens

            with ThreadPoolExecutor(CLIENTS) as pool:
                total = sum(pool.map(ask, range(CLIENTS)))
            metrics = direct.get(url.removesuffix("v1") + "metrics").text
        finally:
            server.terminate()
    print(f"{total:,} tokens under {limit / 2**20:,.0f} MiB")
    print(*(line for line in metrics.splitlines() if "parked" in line), sep="\n")
    assert total >= wanted

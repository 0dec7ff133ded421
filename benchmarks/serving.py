"""Tokens a second for one client and for several: here, in llama-server and in transformers.

Usage: python -m benchmarks.serving [--gguf FILE ...] [--llama-server PATH] [--clients 1,8]
`python -m benchmarks.gguf_file` writes the same weights for llama-server.

Each client sends its own short prompt at the same moment, and gets a fixed number of greedy tokens.
The time runs from the first request to the last reply, and so includes the prompts. transformers'
continuous batching runs in this process, and is spared HTTP.
"""

import argparse
import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import cycle, islice, product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from kvstream_torch._cli.flags.common import DEFAULT_MODEL
from kvstream_torch._measure.hardware import choose_dtype, describe

CPU = torch.device("cpu")
CONTEXT = 1024  # of each client
WARM_UP_TOKENS = 2
HEAD_START = 0.5  # seconds

Engine = Callable[[list[list[int]], int], int]  # from prompts and their new tokens, to those made


def call(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{path}: {response.status} {response.read()[:500]!r}")
        return json.load(response)


@contextmanager
def server(command: list[Any], end_token: int) -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def generate(prompts: list[list[int]], tokens: int) -> int:
        fields = {"max_tokens": tokens, "temperature": 0, "logit_bias": {end_token: -100}}
        with ThreadPoolExecutor(len(prompts)) as clients:
            bodies = [fields | {"prompt": prompt} for prompt in prompts]
            replies = clients.map(lambda body: call(port, "/v1/completions", body), bodies)
            return sum(reply["usage"]["completion_tokens"] for reply in replies)

    words = list(map(str, [*command, "--host", "127.0.0.1", "--port", port]))
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError):
                    call(port, "/health")
                    break
                time.sleep(0.2)
            else:
                raise SystemExit(f"this ended before it served: {' '.join(words)}")
            yield generate
        finally:
            process.terminate()


@contextmanager
def continuous_batching(name: str, dtype: torch.dtype, most: int) -> Iterator[Engine]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8 * most, max_batch_tokens=CONTEXT)
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=sizes
    ) as manager:

        def generate(prompts: list[list[int]], tokens: int) -> int:
            for prompt in prompts:
                manager.add_request(prompt, max_new_tokens=tokens)
            return sum(len(manager.get_result().generated_tokens) for _ in prompts)

        yield generate


def measure(label: str, engine: Engine, text: list[int], args: argparse.Namespace) -> None:
    unread = (text[at : at + args.prompt] for at in range(0, len(text), args.prompt))
    engine([next(unread) for _ in range(2)], WARM_UP_TOKENS)
    rates = []
    for clients in args.clients:
        prompts, began = [next(unread) for _ in range(clients)], time.perf_counter()
        if (made := engine(prompts, args.tokens)) != clients * args.tokens:
            raise SystemExit(f"{label} made {made} tokens, not {clients * args.tokens}")
        rates.append(made / (time.perf_counter() - began))
    figures = ", ".join(f"{n}: {rate:.1f}" for n, rate in zip(args.clients, rates, strict=True))
    print(f"{label}: {figures}; the last is {rates[-1] / rates[0]:.2f} times the first", flush=True)


def measure_wait(engine: Engine, text: list[int], args: argparse.Namespace) -> None:
    """A short request that arrives while a long prompt is being read."""

    def seconds(prompt: list[int]) -> float:
        began = time.perf_counter()
        engine([prompt], 1)
        return time.perf_counter() - began

    with ThreadPoolExecutor() as client:
        long = client.submit(seconds, list(islice(cycle(text[1:]), args.long)))
        time.sleep(HEAD_START)
        short = seconds(text[-args.prompt :])
    print(f"  first token: {long.result():.1f} s for {args.long} tokens, {short:.1f} s behind them")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--engines", default="kvstream,transformers")
    parser.add_argument("--gguf", nargs="*", default=[], type=Path, metavar="FILE")
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--clients", default="1,8", type=lambda s: list(map(int, s.split(","))))
    parser.add_argument("--prompt", type=int, default=16, help="tokens in a prompt")
    parser.add_argument("--tokens", type=int, default=48, help="tokens in an answer")
    parser.add_argument("--long", type=int, default=3072, help="tokens in the long prompt, or 0")
    args = parser.parse_args(argv)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text, end = tokenizer.encode(topics["types"]), tokenizer.eos_token_id
    dtype, most = choose_dtype(args.dtype, CPU), max(args.clients)
    print(f"Tokens a second by clients: {args.model}, on {describe(CPU)}")

    if "kvstream" in args.engines:
        command = [sys.executable, "-m", "kvstream_torch", "serve", "--model", args.model]
        command += [
            "--device",
            "cpu",
            "--dtype",
            args.dtype,
            "--parallel",
            most,
            "--reuse-ram",
            "1g",
        ]
        with server([*command, "--context", CONTEXT + args.long], end) as engine:
            measure(f"kvstream serve, {dtype}", engine, text, args)
            if args.long:
                measure_wait(engine, text, args)
    for file, flash in product(args.gguf, ("on", "off")):
        command = [args.llama_server, "-m", file, "-np", most, "-c", most * CONTEXT, "-ngl", 0]
        command += ["-t", torch.get_num_threads(), "-fa", flash]
        with server(command, end) as engine:
            measure(f"llama-server -fa {flash}, {file.name}", engine, text, args)
    if "transformers" in args.engines:
        with continuous_batching(args.model, dtype, most) as engine:
            measure(f"transformers' continuous batching, {dtype}", engine, text, args)


if __name__ == "__main__":
    main()

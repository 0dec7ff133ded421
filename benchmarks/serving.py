"""Tokens a second over HTTP, here and in llama-server, each with and without lookup drafts.

Usage: python -m benchmarks.serving [--gguf FILE ...] [--llama-server PATH] [--tasks edit,prose]
`python -m benchmarks.gguf_file` writes the same weights for llama-server.

edit   one client asks for a source file of about 1,200 tokens back, with one name changed
prose  one client asks for a story
eight  eight clients at once, each with a short prompt of its own

Answers are greedy. The time runs from the first request to the last reply, and so includes the
prompts, which no server keeps. The servers take turns, and each shows its best round.
"""

import argparse
import http.client
import inspect
import json
import linecache
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from kvstream_torch._cli.flags.common import DEFAULT_MODEL
from kvstream_torch._measure.hardware import choose_dtype, describe

CPU = torch.device("cpu")
CONTEXT, CLIENTS = 4096, 8
TOPICS = "a lighthouse", "a baker", "a comet", "a river", "a violin", "a fox", "a glacier", "a map"
SOURCE = inspect.getsource(linecache)
OLD_NAME, NEW_NAME = "updatecache", "refresh"


class Task(NamedTuple):
    questions: list[str]
    tokens: int  # the most in an answer
    opening: str = ""  # that the answer is given
    wanted: str | None = None  # the rest of the right answer


def tasks() -> dict[str, Task]:
    edit = f"Rename {OLD_NAME} to {NEW_NAME}, and return the whole file.\n\n```python\n{SOURCE}```"
    # The answer is given the docstring, in which a small model can lose its place and loop.
    head, start, rest = SOURCE.replace(OLD_NAME, NEW_NAME).partition("import functools")
    stories = [f"Tell a long story about {topic}." for topic in TOPICS]
    return {
        "edit": Task([edit], 1500, f"```python\n{head}{start}", rest),
        "prose": Task(stories[:1], 128),
        "eight": Task(stories, 48),
    }


def call(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{path}: {response.status} {response.read()[:500]!r}")
        return json.load(response)


@contextmanager
def server(command: list[Any]) -> Iterator[int]:
    """Yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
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
            yield port
        finally:
            process.terminate()


def commands(args: argparse.Namespace) -> dict[str, list[Any]]:
    ours = [sys.executable, "-m", "kvstream_torch", "serve", "--model", args.model]
    ours += ["--device", "cpu", "--dtype", args.dtype, "--context", CONTEXT, "--reuse-ram", 0]
    found = {"kvstream": ours, "kvstream --no-drafts": [*ours, "--no-drafts"]}
    for file, drafts in product(args.gguf, args.llama_drafts.split(",")):
        command = [args.llama_server, "-m", file, "-np", CLIENTS, "-c", CLIENTS * CONTEXT]
        command += ["-ngl", 0, "-t", torch.get_num_threads(), "--spec-type", drafts]
        found[f"llama-server {file.stem} {drafts}"] = command + args.setting.split()
    return found


def run(port: int, task: Task, tokenizer: Any) -> tuple[float, str]:
    """Tokens a second, and what they came to."""

    def body(question: str) -> dict[str, Any]:
        chat = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        fields = {"max_tokens": task.tokens, "temperature": 0, "stop": ["```"]}
        fields |= {"cache_prompt": False}  # for llama-server
        return fields | {"prompt": tokenizer.encode(text + task.opening)}

    bodies, began = list(map(body, task.questions)), time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as clients:
        replies = list(clients.map(lambda each: call(port, "/v1/completions", each), bodies))
    seconds = time.perf_counter() - began
    made = sum(reply["usage"]["completion_tokens"] for reply in replies)
    outcome = f"{made} tokens in {seconds:.1f} s"
    if task.wanted:
        lines = (text.splitlines() for text in (replies[0]["choices"][0]["text"], task.wanted))
        outcome += f", {SequenceMatcher(None, *lines).ratio():.0%} of the lines right"
    return made / seconds, outcome


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tasks", default="edit,prose,eight")
    parser.add_argument("--rounds", type=int, default=3, help="of all but the edit")
    parser.add_argument("--gguf", nargs="*", default=[], type=Path, metavar="FILE")
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--llama-drafts", default="none,ngram-simple", help="its --spec-type")
    parser.add_argument("--setting", default="", help="more flags for llama-server")
    args = parser.parse_args(argv)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    print(f"{args.model}, ours in {choose_dtype(args.dtype, CPU)}, on {describe(CPU)}")
    with ExitStack() as stack:
        ports = {name: stack.enter_context(server(each)) for name, each in commands(args).items()}
        for port in ports.values():
            run(port, Task(["Hello.", "Count to ten."], 8), tokenizer)
        for name in args.tasks.split(","):
            best = dict.fromkeys(ports, (0.0, ""))
            for _, label in product(range(1 if name == "edit" else args.rounds), ports):
                best[label] = max(best[label], run(ports[label], tasks()[name], tokenizer))
            for label, (rate, outcome) in best.items():
                print(f"{name}, {label}: {rate:.1f} tokens a second; {outcome}", flush=True)


if __name__ == "__main__":
    main()

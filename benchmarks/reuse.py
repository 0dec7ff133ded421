"""What `enable` gains and costs, on a real model and text.

    python -m benchmarks.reuse book.txt --model ibm-granite/granite-4.0-350m --context 32000

questions  the time to the first token of a first question, a second, and one in a new process
overhead   whole requests with nothing to reuse, taking turns with a plain StreamingCache
limits     mixed requests under small limits; bytes need no trained weights, so the model is tiny
weights    the check of all the weights that each request makes, beside a decoded token
crowd      a request's time with 100 and with 3,000 other prompts kept, also on a tiny model
"""

import argparse
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers

from kvstream_torch import StreamingCache, enable
from kvstream_torch._cli.text import read_text
from kvstream_torch._hf.feeding import cache_keyword, default_chunk
from kvstream_torch._hf.identity import ModelState

QUESTIONS = (
    "What is this text about? Answer in one sentence.",
    "Name three people or places that it mentions.",
    "Which event is described last?",
)
PARTS = ("questions", "overhead", "limits", "weights", "crowd")
ANSWER_TOKENS = 16


class Clock:
    """A streamer. It is given the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def timed_request(model: Any, ids: list[int], **options: Any) -> dict[str, float]:
    prompt, clock = torch.tensor([ids], device=model.device), Clock()
    length = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
    mask = torch.ones_like(prompt)
    model.generate(prompt, attention_mask=mask, do_sample=False, streamer=clock, **length | options)
    start = clock.times[0]
    return {"first_token_s": clock.times[2] - start, "request_s": time.perf_counter() - start}


def load(args: argparse.Namespace) -> tuple[Any, Any, list[int]]:
    """The model is warm: its kernels are loaded, and its weights have been read."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    text = tokenizer(
        read_text(args.text, args.encoding)[: 16 * args.context], verbose=False
    ).input_ids
    if len(text) < args.context:
        raise SystemExit(f"{args.text} has only {len(text)} tokens; lower --context")
    with enable(model.to(args.device), budget=256, chunk=384):
        timed_request(model, text[-500:])
    return model, tokenizer, text


def ask(args: argparse.Namespace, folder: str, questions: tuple[str, ...]) -> list[dict[str, Any]]:
    model, tokenizer, text = load(args)
    document, results = tokenizer.decode(text[: args.context], skip_special_tokens=True), []
    start = time.perf_counter()
    with enable(model, reuse_dir=folder) as switch:
        enable_s = time.perf_counter() - start
        for question in questions:
            message = {"role": "user", "content": f"{document}\n\n{question}"}
            ids = tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
            with switch.request() as request:
                times = timed_request(model, ids)
            stats = switch.stats()
            kept = {"ram_bytes": stats.ram_bytes, "disk_bytes": stats.disk_bytes}
            counts = {"prompt_tokens": len(ids), "reused_tokens": request.reused}
            results.append(times | counts | kept | {"enable_s": enable_s})
    return results


def questions(args: argparse.Namespace) -> dict[str, Any]:
    """The files are likely still in the system's page cache when the new process reads them."""
    with tempfile.TemporaryDirectory() as folder:
        first, second = ask(args, folder, QUESTIONS[:2])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            (restarted,) = process.submit(ask, args, folder, QUESTIONS[2:]).result()
    wait = first["first_token_s"]
    return {
        "first": first,
        "second": second,
        "restarted": restarted,
        "second_speedup": wait / second["first_token_s"],
        "restart_speedup": wait / (restarted["enable_s"] + restarted["first_token_s"]),
    }


def overhead(args: argparse.Namespace) -> dict[str, Any]:
    """The plain cache gets the better of one call and chunks. Each ratio is within one round."""
    model, _, text = load(args)
    ids = text[: min(args.overhead_context, args.context)]

    def plain(**options: Any) -> float:
        start = time.perf_counter()
        timed_request(model, ids, **{cache_keyword(model): StreamingCache(model)}, **options)
        return time.perf_counter() - start

    def enabled(on_disk: bool) -> float:
        with (
            tempfile.TemporaryDirectory() as folder,
            enable(model, reuse_dir=folder if on_disk else None),
        ):
            return timed_request(model, ids)["request_s"]

    runs = {
        "plain": plain,
        "plain_in_chunks": lambda: plain(prefill_chunk_size=default_chunk(model.device)),
        "enable": lambda: enabled(False),
        "enable_with_reuse_dir": lambda: enabled(True),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(args.rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            seconds[name].append(runs[name]())
    best = min(list(seconds.values())[:2], key=statistics.median)
    ratios = {
        f"{name}_ratio": statistics.median(a / b for a, b in zip(seconds[name], best, strict=True))
        for name in list(runs)[2:]
    }
    return {"prompt_tokens": len(ids), "seconds": seconds} | ratios


def mixed_prompts(text: list[int], count: int, longest: int) -> Iterator[list[int]]:
    """New documents, new questions, edits and further turns, after one system prompt."""
    rng = random.Random(0)

    def passage(most: int) -> list[int]:
        start = rng.randrange(len(text) - most)
        return text[start : start + rng.randint(most // 4, most)]

    system, earlier = text[: longest // 4], []
    for _ in range(count):
        kind = rng.choice(["new", "question", "edit", "turn"]) if earlier else "new"
        old = rng.choice(earlier[-8:]) if earlier else []
        if kind == "new":
            prompt = system + passage(longest)
        elif kind == "edit":
            at = rng.randrange(len(old))
            prompt = old[:at] + passage(8) + old[at:]
        else:
            prompt = (old[:-10] if kind == "question" else old) + passage(40)
        earlier.append(prompt)
        yield prompt


def serve_mixed(
    model: Any, prompts: Iterator[list[int]], folder: Path, ram: int, disk: int
) -> dict[str, int]:
    """The most bytes after any request. The folder is measured by the file system."""
    most_ram = most_disk = 0
    with enable(model, reuse_ram=ram, reuse_dir=folder, reuse_disk=disk) as switch:
        for prompt in prompts:
            timed_request(model, prompt, min_new_tokens=2, max_new_tokens=2)
            stats = switch.stats()
            most_ram = max(most_ram, stats.ram_bytes)
            sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
            most_disk = max(most_disk, sum(sizes))
    totals = {name: getattr(stats, name) for name in ("requests", "prompt_tokens", "reused_tokens")}
    return totals | {
        "reuse_ram": ram,
        "most_ram": most_ram,
        "reuse_disk": disk,
        "most_disk": most_disk,
    }


def limits(args: argparse.Namespace) -> dict[str, int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = tokenizer(read_text(args.text, args.encoding)[:400_000], verbose=False).input_ids
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **shape)
    model = transformers.LlamaForCausalLM(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        return serve_mixed(model, mixed_prompts(text, 200, 2000), Path(folder), 2**23, 2**24)


def weights(args: argparse.Namespace) -> dict[str, float]:
    model, _, text = load(args)
    checks, tokens = [], []
    with enable(model):
        for _ in range(args.rounds):
            times = timed_request(model, text[:64])
            tokens.append((times["request_s"] - times["first_token_s"]) / (ANSWER_TOKENS - 1))
            start = time.perf_counter()
            ModelState(model).identity(model)
            checks.append(time.perf_counter() - start)
    return {"check_s": statistics.median(checks), "token_s": statistics.median(tokens)}


def crowd(args: argparse.Namespace) -> dict[str, Any]:
    """Every prompt has 180 tokens, of which the first 30 are the same. The requests take turns."""
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=2, **shape)
    system, seconds, models = torch.randint(3, 96, (30,)), {}, {}

    def another() -> torch.Tensor:
        return torch.cat([system, torch.randint(3, 96, (150,))])

    def request(model: Any, ids: torch.Tensor) -> float:
        return timed_request(model, ids.tolist(), min_new_tokens=1, max_new_tokens=1)["request_s"]

    with ExitStack() as stack:
        for tier, count in itertools.product(("ram", "disk"), (100, 3000)):
            model = models[tier, count] = transformers.LlamaForCausalLM(config).eval()
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            where = {"reuse_ram": 0, "reuse_dir": folder} if tier == "disk" else {}
            library = stack.enter_context(enable(model, **where))._library
            request(model, ids := another())
            scope = library.scope(ModelState(model), "")
            snapshots = library.look_up(scope, ids.int().numpy()).wait().snapshots
            for _ in range(count - 1):  # one prompt's keys stand for all, which fills it quickly
                library.keep(scope, another().int().numpy(), snapshots)
                library.flush()
        for _, (case, model) in itertools.product(range(25), models.items()):
            seconds.setdefault(case, []).append(request(model, another()))
    medians = {case: statistics.median(times) for case, times in seconds.items()}
    ratios = {f"{tier}_ratio": medians[tier, 3000] / medians[tier, 100] for tier in ("ram", "disk")}
    return {f"{tier}_{count}_s": median for (tier, count), median in medians.items()} | ratios


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text")
    parser.add_argument("--encoding")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--context", type=int, default=32000, help="tokens of the document")
    parser.add_argument("--overhead-context", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    for part in (questions, overhead, limits, weights, crowd):
        if part.__name__ in args.parts:
            print(json.dumps({part.__name__: part(args)}, indent=2), flush=True)


if __name__ == "__main__":
    main()

"""Answers as users get them: by `generate`, by `generate` under `enable`, and by serve's engine.

Usage: python -m benchmarks.answers [--shape NAME] [--context TOKENS] [--rows N]

The weights and the tokens are random. Each way answers a first question on a long document, and
then a second, which shows what it can reuse: the document, and on a GPU its CUDA graph.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kvstream_torch import enable
from kvstream_torch._base.options import parse_size
from kvstream_torch._hf.feeding import default_chunk
from kvstream_torch._measure.bench.model import random_model, random_tokens
from kvstream_torch._measure.bench.timing import growing_attention
from kvstream_torch._measure.hardware import choose_device, choose_dtype, describe
from kvstream_torch._measure.shapes import SHAPES
from kvstream_torch._run.engine import Engine
from kvstream_torch._run.generation import Generation
from kvstream_torch._run.opening import choose_job, open_engine
from kvstream_torch._run.sampling import Sampler, Sampling

QUESTION = 32  # tokens
WARM_TOKENS = 300
Way = Callable[[list[list[int]], int], list[float]]  # (prompts, tokens) to each token's time


def by_generate(model: Any, prompts: list[list[int]], tokens: int, **options: Any) -> list[float]:
    times = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, 0].item()  # waits for the step
        times.append(time.perf_counter())
        return scores

    ids = torch.tensor(prompts, device=model.device)
    options |= {"attention_mask": torch.ones_like(ids), "logits_processor": [note]}
    model.generate(ids, max_new_tokens=tokens, do_sample=False, eos_token_id=None, **options)
    return times


def by_engine(engine: Engine, prompts: list[list[int]], tokens: int) -> list[float]:
    times: list[float] = []
    generations = [Generation(each, tokens, Sampler(Sampling(0), each)) for each in prompts]
    for generation in generations:
        generation.on_token = lambda token, logprobs: times.append(time.perf_counter())
        engine.submit(generation)
    engine.drain()
    for generation in generations:
        if generation.error:
            raise generation.error
    return times


def report(name: str, way: Way, model: Any, args: argparse.Namespace, rows: int = 1) -> None:
    way([random_tokens(model, min(WARM_TOKENS, args.context))], 3)  # loads most kernels
    document, figures = random_tokens(model, args.context), []
    for _ in range(2):
        prompts = [document + random_tokens(model, QUESTION) for _ in range(rows)]
        began = time.perf_counter()
        times = way(prompts, args.tokens)
        figures += [times[0] - began, (len(times) - 1) / (times[-1] - times[0])]
    print(f"{name:<24}" + "".join(f"{figure:>16,.2f}" for figure in figures))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--context", type=partial(parse_size, "--context"), default="32k")
    parser.add_argument("--tokens", type=int, default=128, help="in an answer")
    parser.add_argument("--rows", type=int, default=8, help="the engine's clients")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    model = random_model(SHAPES[args.shape], choose_dtype(args.dtype, device), device)
    print(f"{args.shape} in {model.dtype}, {args.context:,} tokens, on {describe(device)}")
    print(f"{'':<24}{'first question':>32}{'second question':>32}")
    print(f"{'':<24}" + f"{'first token s':>16}{'tokens/s':>16}" * 2)

    plain = partial(by_generate, model)
    with growing_attention(device):
        report("generate", partial(plain, prefill_chunk_size=default_chunk(device)), model, args)
    with enable(model):
        report("enable", plain, model, args)
    if device.type == "cuda":
        with enable(model):
            report("enable, no graph", partial(plain, disable_compile=True), model, args)
    job = choose_job(model, {}, rows=args.rows, context=args.context + QUESTION + args.tokens)
    engine = open_engine(model, job, warm_up=True, drafts=False).engine
    for rows in sorted({1, args.rows}):
        report(f"engine, {rows} at once", partial(by_engine, engine), model, args, rows)


if __name__ == "__main__":
    main()

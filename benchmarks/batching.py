"""What rows gain by sharing passes, on real models' shapes with random weights.

Usage: python -m benchmarks.batching [--shapes qwen3.5-0.8b,gemma-3-270m] [--parts clients enable]

clients  tokens a second in the commands' engine, for one short request and for eight at once
enable   the seconds of one `generate` on 32 short rows, plain and under `enable`

The two sides of each take turns, on new prompts each time, and each shows its best round.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import transformers

from kvstream_torch import enable
from kvstream_torch._measure.bench.model import random_tokens, random_weights
from kvstream_torch._measure.bench.ours import as_commands_run_it
from kvstream_torch._measure.bench.timing import take_turns
from kvstream_torch._measure.hardware import choose_device, choose_dtype, describe
from kvstream_torch._measure.shapes import SHAPES
from kvstream_torch._run.opening import choose_job, open_engine

from .answers import by_engine

CLIENTS, ROWS, PROMPT = 8, 32, 16
CONFIGS = {
    "qwen3.5-0.8b": lambda: transformers.Qwen3_5TextConfig(
        num_hidden_layers=24,  # three of every four are recurrent
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        vocab_size=248320,
        tie_word_embeddings=True,
    ),
    "gemma-3-270m": lambda: transformers.Gemma3TextConfig(
        num_hidden_layers=18,  # five of every six slide
        hidden_size=640,
        intermediate_size=2048,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        sliding_window=512,
        vocab_size=262144,
    ),
    "smollm2-135m": lambda: transformers.LlamaConfig(**SHAPES["smollm2-135m"]._asdict()),
}


def best(works: dict[str, Callable[[int], object]], args: argparse.Namespace) -> list[float]:
    """Each work is told how many tokens to make."""
    for work in works.values():
        work(2)  # loads the kernels
    turns = {name: lambda work=work: work(args.tokens) for name, work in works.items()}
    return [min(seconds) for seconds in take_turns(turns, args.rounds, args.device).values()]


def clients(model: Any, args: argparse.Namespace) -> str:
    """Without drafts, which random weights would flatter by repeating themselves."""
    model = as_commands_run_it(model)
    job = choose_job(model, {}, rows=CLIENTS, context=PROMPT + args.tokens)
    engine = open_engine(model, job, warm_up=True, drafts=False).engine

    def asking(count: int) -> Callable[[int], object]:
        return lambda n: by_engine(engine, [random_tokens(model, PROMPT) for _ in range(count)], n)

    alone, together = best({"one": asking(1), "many": asking(CLIENTS)}, args)
    one, many = args.tokens / alone, CLIENTS * args.tokens / together
    return f"{one:.1f} tokens a second alone, {many:.1f} for {CLIENTS}: {many / one:.2f} times"


def enabled(model: Any, args: argparse.Namespace) -> str:
    def answering(generate: Callable[..., Any]) -> Callable[[int], object]:
        def answer(tokens: int) -> None:
            ids = torch.tensor(random_tokens(model, ROWS * PROMPT), device=model.device)
            given = {"attention_mask": torch.ones_like(ids).view(ROWS, -1), "eos_token_id": None}
            generate(ids.view(ROWS, -1), max_new_tokens=tokens, do_sample=False, **given)

        return answer

    own = model.generate
    with enable(model):
        plain, ours = best({"plain": answering(own), "ours": answering(model.generate)}, args)
    return f"{ROWS} rows take {plain:.2f} s, and {ours:.2f} under enable: {ours / plain:.2f} times"


def main(argv: list[str] | None = None) -> None:
    parts = {"clients": clients, "enable": enabled}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", default=",".join(CONFIGS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--tokens", type=int, default=48, help="in an answer")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", type=choose_device, default="auto")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args(argv)
    dtype = choose_dtype(args.dtype, args.device)
    print(f"Prompts of {PROMPT} tokens, answers of {args.tokens}, {dtype}, {describe(args.device)}")
    for shape in args.shapes.split(","):
        model = random_weights(CONFIGS[shape](), dtype, args.device)
        for part in args.parts:
            print(f"{shape}: {parts[part](model, args)}", flush=True)


if __name__ == "__main__":
    main()

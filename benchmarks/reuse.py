"""The wait for a first question on a document, for a second, and for one in a new process.

Usage: python -m benchmarks.reuse book.txt [--model NAME] [--context 32000]

The questions go through `enable` with a folder, whose files the new process likely finds in the
system's page cache. Each time is to the first token, and the last includes `enable` itself.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvstream_torch import enable
from kvstream_torch._cli.flags.common import DEFAULT_MODEL
from kvstream_torch._measure.hardware import choose_device, choose_dtype, describe

from .answers import by_generate

QUESTIONS = {
    "first": "What is this text about? Answer in one sentence.",
    "second": "Name three people or places that it mentions.",
    "after a restart": "Which event is described last?",
}


def ask(args: argparse.Namespace, folder: str, *names: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    dtype = choose_dtype(args.dtype, args.device)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    text = tokenizer.encode(args.text.read_text("utf-8")[: 16 * args.context], verbose=False)
    if len(text) < args.context:
        raise SystemExit(f"{args.text} has only {len(text)} tokens; lower --context")
    with enable(model, budget=256, chunk=384):  # loads the weights and the kernels
        by_generate(model, [text[-500:]], 2)
    document, prompts = tokenizer.decode(text[: args.context], skip_special_tokens=True), {}
    for name in names:
        message = {"role": "user", "content": f"{document}\n\n{QUESTIONS[name]}"}
        prompts[name] = tokenizer.apply_chat_template([message], add_generation_prompt=True)
    began = time.perf_counter()
    with enable(model, reuse_dir=folder) as switch, torch.inference_mode():
        for name, prompt in prompts.items():
            before = switch.stats().reused_tokens
            seconds = by_generate(model, [prompt["input_ids"]], 16)[0] - began
            reused = switch.stats().reused_tokens - before
            print(f"{name}: {seconds:.2f} s, reusing {reused:,} tokens", flush=True)
            began = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=32000, help="tokens of the document")
    parser.add_argument("--device", type=choose_device, default="auto")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    print(f"{args.model} in {choose_dtype(args.dtype, args.device)}, on {describe(args.device)}")
    with tempfile.TemporaryDirectory() as folder:
        ask(args, folder, "first", "second")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(ask, args, folder, "after a restart").result()


if __name__ == "__main__":
    main()

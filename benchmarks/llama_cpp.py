"""The whole job, here and in llama.cpp: a real model reads a text on a CPU, and answers.

Usage: python -m benchmarks.llama_cpp TEXT [--contexts 4k,32000] [--types F32,Q8_0] [--layers N]
It needs llama.cpp's llama-completion, built for this processor, and the gguf package.

Both sides get the same checkpoint, prompt and threads. llama.cpp's settings are first tried on one
layer. Each type of weights then runs in the best for the first token, and the best for later ones.
"""

import argparse
import re
import shutil
import subprocess
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvstream_torch._base.options import parse_size
from kvstream_torch._cli.flags.common import DEFAULT_MODEL
from kvstream_torch._measure.bench.entrants import PEERS, parse_entrants
from kvstream_torch._measure.bench.job import asking_about, run_jobs
from kvstream_torch._measure.bench.subject import TimedModel
from kvstream_torch._measure.bench.timing import SkippedError
from kvstream_torch._measure.hardware import choose_dtype, describe

from .gguf_file import write_gguf

CPU = torch.device("cpu")
# Quantised values need flash attention. Without it, small batches (-ub) read a long prompt faster.
SETTINGS = [
    f"-fa {flash} -ctk {keys} -ctv {values} -ub {batch}"
    for flash, keys, values in (
        ("on", "f16", "f16"),
        ("on", "f32", "f32"),
        ("on", "q8_0", "q8_0"),
        ("off", "f16", "f16"),
        ("off", "f32", "f32"),
        ("off", "q8_0", "f16"),
    )
    for batch in (32, 512)
]
TRIAL_CONTEXT = 8192


class Times(NamedTuple):
    prompt_tokens: int
    first_token_s: float
    ms_per_token: float
    total_s: float

    def __str__(self) -> str:
        token = f"{self.ms_per_token:.1f} ms a token, {self.total_s:.1f} s in all"
        return f"{self.prompt_tokens:,} tokens in {self.first_token_s:.2f} s, {token}"


def run_llama(program: str, model: Path, setting: str, prompt: str, room: int, n: int) -> Times:
    """`n` tokens follow the first. The times are llama.cpp's own, and leave out loading."""
    (file := model.with_name("prompt.txt")).write_text(prompt, "utf-8")
    flags = f"-c {room + n + 8} -n {n + 1} -t {torch.get_num_threads()} -ngl 0 --temp 0 {setting}"
    flags += " --ignore-eos --perf --no-escape --no-display-prompt -no-cnv"
    command = [program, "-m", str(model), "-f", str(file), *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    found = re.findall(r"eval time = *([\d.]+) ms / *(\d+)", done.stderr)
    if done.returncode or len(found) != 2:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    (first, tokens), (later, steps) = ((float(ms), int(count)) for ms, count in found)
    return Times(tokens, first / 1000, later / steps, (first + later) / 1000)


def load(name: str, layers: int | None, dtype: torch.dtype) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if layers:
        model.model.layers = model.model.layers[:layers]
        model.config.num_hidden_layers = layers
        model.config.layer_types = model.config.layer_types[:layers]
    return model


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--program", default="llama-completion", metavar="PATH")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a dense Granite 4")
    parser.add_argument("--contexts", default="32000")
    parser.add_argument("--tokens", type=int, default=64, help="after the first")
    parser.add_argument("--layers", type=int, help="keep only the first ones, on both sides")
    parser.add_argument("--types", default="F32,Q8_0", help="of llama.cpp's weights")
    parser.add_argument("--setting", help="llama.cpp's flags, in place of the trial")
    parser.add_argument("--dtype", default="auto", help="of our weights")
    parser.add_argument("--caches", default="kvstream", help="as in kvstream bench; '' for none")
    args = parser.parse_args(argv)
    if not shutil.which(args.program):
        parser.error(f"there is no program {args.program}; name it with --program")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    contexts = [parse_size("each of --contexts", text) for text in args.contexts.split(",")]
    entrants = parse_entrants(args.caches, {}, PEERS) if args.caches else []
    dtype, tokenizer = choose_dtype(args.dtype, CPU), AutoTokenizer.from_pretrained(args.model)
    document = tokenizer.encode(args.text.read_text("utf-8"))
    if len(document) < max(contexts):
        raise SystemExit(f"{args.text} has only {len(document):,} tokens; lower --contexts")
    model, settings = load(args.model, args.layers, dtype), [args.setting]
    try:
        TimedModel(model).check_context(max(contexts) + args.tokens)
    except SkippedError as error:
        raise SystemExit(f"the job is too long: {error}; lower --contexts") from None
    print(f"{args.model}, {model.config.num_hidden_layers} layers, on {describe(CPU)}")

    with TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")

        def llama(setting: str, context: int) -> Times:
            prompt = tokenizer.decode(asking_about(document, tokenizer, context))
            return run_llama(args.program, path, setting, prompt, context, args.tokens)

        if not args.setting:
            write_gguf(path, load(args.model, 1, dtype), tokenizer, "Q8_0")
            trials = {own: llama(own, min(max(contexts), TRIAL_CONTEXT)) for own in SETTINGS}
            print(*(f"  trial of {own}: {times}" for own, times in trials.items()), sep="\n")
            reading = min(trials, key=lambda own: trials[own].first_token_s)
            answering = min(trials, key=lambda own: trials[own].ms_per_token)
            settings = sorted({reading, answering})
        for kind in args.types.split(","):
            write_gguf(path, model, tokenizer, kind)
            for setting, context in product(settings, contexts):
                print(f"llama.cpp, {kind}, {setting}: {llama(setting, context)}", flush=True)
    for context in contexts:
        prompt = asking_about(document, tokenizer, context)
        for job in run_jobs(model, entrants, prompt, args.tokens):
            times = Times(context, job.first_token_s, job.ms_per_token, job.total_s)
            print(f"{job.cache}, {dtype}: {job.skipped or times}", flush=True)


if __name__ == "__main__":
    main()

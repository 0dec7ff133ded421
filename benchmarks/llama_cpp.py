"""A token at a depth over its own empty-context time, here and in llama.cpp, on a CPU.

Usage: python -m benchmarks.llama_cpp [--llama-bench PATH] [--depth 32k] [--layers 4]
It needs llama.cpp's llama-bench, and the gguf package.

Both sides get the same shape, random weights of the same type, and the same threads. llama-bench
really prefills its depth, so the model keeps only some layers, with the output head cut in
proportion: attention's share of a token stays what it is in the whole model. Ours also runs the
whole shape, since its fixed costs do not shrink with the layers.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch

from kvstream_torch._base.options import Options, parse_size
from kvstream_torch._measure.bench.entrants import parse_entrants
from kvstream_torch._measure.bench.model import ModelSteps, random_model
from kvstream_torch._measure.bench.steps import measure_steps
from kvstream_torch._measure.hardware import choose_dtype, describe
from kvstream_torch._measure.shapes import SHAPES, ModelShape

CPU = torch.device("cpu")
TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
SETTINGS = [  # a quantised V needs flash attention
    f"-fa {flash} -ctk {keys} -ctv {values}"
    for flash, keys, values in (
        (0, "f16", "f16"),
        (0, "bf16", "bf16"),
        (0, "q8_0", "f16"),
        (1, "f16", "f16"),
        (1, "q8_0", "q8_0"),
    )
]
TRIAL_DEPTH = 4096  # at which the settings are compared
TOKENS, REPEATS = 32, 5


def write_gguf(path: Path, shape: ModelShape, dtype: torch.dtype, context: int) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_context_length(context)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.num_hidden_layers)
    kind = gguf.GGMLQuantizationType[TYPES[dtype]]
    for name, weight in random_model(shape, torch.float32, CPU).named_parameters():
        values: np.ndarray = weight.detach().numpy()
        own = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_ms(program: str, model: Path, setting: str, depth: int) -> float:
    flags = f"-p 0 -n {TOKENS} -d {depth} -r {REPEATS} -t {torch.get_num_threads()} -ngl 0 -o json"
    command = [program, "-m", str(model), *flags.split(), *setting.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    (test,) = json.loads(done.stdout)
    return median(test["samples_ns"]) / TOKENS / 1e6


def report(label: str, ms: float, empty: float, more: str = "") -> None:
    print(f"{label}: {ms:.2f} ms, {ms / empty:.2f} times its empty {empty:.2f}{more}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PATH")
    parser.add_argument("--shape", choices=SHAPES, default=next(iter(SHAPES)))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--depth", default="32k")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--caches", default="kvstream,kvstream:threshold=0")
    args = parser.parse_args(argv)
    if not (program := shutil.which(args.llama_bench)):
        parser.error(f"there is no program {args.llama_bench}; name it with --llama-bench")
    depth, dtype = parse_size("--depth", args.depth), choose_dtype(args.dtype, CPU)
    entrants, whole = parse_entrants(args.caches, Options(), ()), SHAPES[args.shape]
    vocabulary = whole.vocab_size * args.layers // whole.num_hidden_layers
    cut = whole._replace(num_hidden_layers=args.layers, vocab_size=vocabulary)
    print(f"{args.shape}'s shape at {depth:,} random tokens, in {dtype}, on {describe(CPU)}")

    with TemporaryDirectory() as folder:
        model = Path(folder, "random.gguf")
        write_gguf(model, cut, dtype, depth + TOKENS)
        trials = {own: llama_ms(program, model, own, min(depth, TRIAL_DEPTH)) for own in SETTINGS}
        for setting, ms in trials.items():
            print(f"  {setting} at {min(depth, TRIAL_DEPTH):,}: {ms:.2f} ms", flush=True)
        best = min(trials, key=trials.__getitem__)
        times = [llama_ms(program, model, best, each) for each in (depth, 0)]
        report(f"llama.cpp {best}, {args.layers} layers", *times)
    for shape in dict.fromkeys((cut, whole)):
        subject = ModelSteps(random_model(shape, dtype, CPU), longest_prefill=0)
        for row in measure_steps(subject, entrants, depth, TOKENS):
            label = f"{row.cache}, {shape.num_hidden_layers} layers"
            if row.skipped:
                raise SystemExit(f"{label}: {row.skipped}")
            report(label, row.ms_per_token, row.empty_ms, f"; {row.cells:,.0f} cells a query")


if __name__ == "__main__":
    main()

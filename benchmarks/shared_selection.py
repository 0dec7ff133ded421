"""What an ordinary model loses when all its heads share one selection, as a latent's do.

Usage: python -m benchmarks.shared_selection MODEL TEXT [--context 32000] [--budgets 2048,8192]

Each token's keys and values, of all KV heads, are laid side by side as one latent. The matrices
that expand it only pick a head's own channels, so dense attention is unchanged. The prompt is read
densely, so the figures are those of decoding.
"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvstream_torch import StreamingCache
from kvstream_torch._base.options import Options, parse_size
from kvstream_torch._hf.layers import StreamedLayer
from kvstream_torch._measure.asking import ask
from kvstream_torch._measure.comparison import streamed_copy
from kvstream_torch._measure.dense import DenseRun, divergence, run_dense
from kvstream_torch._measure.feeding import Feeder
from kvstream_torch._measure.kept import KeptRuns
from kvstream_torch._measure.recall import outcomes, recall_of
from kvstream_torch._measure.tasks import parse_tasks, plant
from kvstream_torch._stream.latent import Expansion
from kvstream_torch.kernels.layout import MAX_QUERIES


def side_by_side(k: Tensor, v: Tensor) -> Tensor:
    """[batch, 1, tokens, 2 * kv_heads * head_dim]"""
    return torch.cat([k, v], 1).transpose(1, 2).flatten(2)[:, None]


class OneSelection(StreamedLayer):
    latent = 0  # to the model, it is an ordinary layer

    def attend(self, q: Tensor, kv: tuple[Tensor, Tensor], *rest: Any) -> Tensor:
        latents, (_, heads, _, size) = side_by_side(*kv), kv[0].shape
        picks = torch.eye(2 * heads * size).to(q).view(2, heads, size, -1)
        expansion = Expansion(*picks.repeat_interleave(q.shape[1] // heads, 1))
        return super().attend(q, (latents, latents), *rest[:-1], expansion)


def shared_copy(model: Any, dense: Any, options: Options) -> StreamingCache:
    cache = StreamingCache(model, **asdict(options))
    for ours, theirs in zip(cache.layers, dense.layers, strict=True):
        latents = side_by_side(theirs.keys, theirs.values)
        ours.expect_latent(latents.shape[3], latents.shape[3])
        ours.stream.append(latents, latents)
        ours.__class__ = OneSelection
    cache.contents.origin.mark()
    return cache


@torch.inference_mode()
def report(model: Any, dense: DenseRun, budgets: list[int]) -> Iterator[str]:
    for budget in budgets:
        for name, copy in (("for each KV head", streamed_copy), ("shared", shared_copy)):
            feeder = Feeder(model, copy(model, dense.cache, Options(budget=budget)))
            answers = ask(feeder, dense.tasks, MAX_QUERIES)
            asked = [outcomes(x, answers[n], dense.answers[n]) for n, x in dense.tasks.items()]
            kl = divergence(dense.scores, feeder.score(dense.scored[:-1], MAX_QUERIES)).mean()
            recall = recall_of([outcome for some in asked for outcome in some])
            yield f"budget {budget}, {name}: KL {kl:.4f}, {recall}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--context", default="32000")
    parser.add_argument("--tokens", default="128", help="how many are scored")
    parser.add_argument("--budgets", default="2048,8192")
    parser.add_argument("--tasks", default="keys,values")
    parser.add_argument("--keep", help="a folder for the dense run, as in `kvstream eval`")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    scored, context = parse_size("--tokens", args.tokens) + 1, parse_size("--context", args.context)
    ids = tokenizer(args.text.read_text("utf-8-sig")).input_ids[: context + scored]
    prompt, tasks = plant(ids[:-scored], tokenizer, parse_tasks(args.tasks), 0, None)
    kept = KeptRuns(args.keep, model, prompt) if args.keep else None
    dense = run_dense(model, prompt, ids[-scored:], tasks, kept=kept)
    for line in report(model, dense, [parse_size("--budgets", b) for b in args.budgets.split(",")]):
        print(line, flush=True)


if __name__ == "__main__":
    main()

"""Runs tasks of lm-evaluation-harness through the cache, and through dense attention.

pip install lm_eval accelerate
python examples/harness.py wikitext --limit 2 --budget 1024
"""

import argparse

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

from kvstream_torch import StreamingCache


class StreamedLM(HFLM):
    """Gives each batch of requests a cache of its own."""

    def __init__(self, model, tokenizer, **options):
        super().__init__(model, tokenizer=tokenizer)
        self.options = options
        self.longest = 0  # tokens in a request

    @torch.no_grad()
    def _model_call(self, inps, attn_mask=None, labels=None):
        # A log-likelihood is scored in one long call. Stepwise, its tokens select as in decoding.
        cache = StreamingCache(self.model, prefill="stepwise", **self.options)
        self.longest = max(self.longest, inps.shape[1])
        return self.model(inps, past_key_values=cache, use_cache=True).logits

    def _model_generate(self, context, max_length, stop, **arguments):
        cache = StreamingCache(self.model, **self.options)
        output = super()._model_generate(
            context, max_length, stop, past_key_values=cache, **arguments
        )
        self.longest = max(self.longest, output.shape[1])
        return output


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", type=int, default=1024, help="cells for each query")
    parser.add_argument("--limit", type=int, help="documents of each task")
    parser.add_argument(
        "--include-path", help="a folder with tasks of your own, in place of the harness's"
    )
    args = parser.parse_args(argv)

    dense = HFLM(args.model, device="cuda" if torch.cuda.is_available() else "cpu")
    streamed = StreamedLM(dense.model, dense.tokenizer, budget=args.budget)
    manager = TaskManager(include_path=args.include_path, include_defaults=not args.include_path)
    results = {}
    for name, model in (("dense", dense), ("streamed", streamed)):
        report = lm_eval.simple_evaluate(
            model, tasks=args.tasks, limit=args.limit, task_manager=manager
        )
        print(f"{name}\n{make_table(report)}")
        results[name] = report["results"]
    if streamed.longest <= args.budget:
        print(f"Nothing was left out: no request passed {streamed.longest} tokens. Lower --budget.")
    return results


if __name__ == "__main__":
    main()

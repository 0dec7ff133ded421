"""How far back a model can fetch a fact at all, with its own dense attention.

Usage: python -m benchmarks.distance MODEL TEXT [--jumps 0,32k,64k,96k,124k]

A short text holds the facts. The positions then jump, and more text and the questions follow. So
the facts are as distant as in a long text, with far fewer tokens to compete with them.
"""

import argparse
from copy import deepcopy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvstream_torch._base.options import parse_size
from kvstream_torch._cli.text import read_text
from kvstream_torch._measure.tasks import plant

BEFORE, AFTER, FACTS = 2048, 512, 16


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--jumps", default="0,32k,64k,96k,124k")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    ids = tokenizer(read_text(args.text, None)[: 10 * (BEFORE + AFTER)]).input_ids
    early, tasks = plant(ids[:BEFORE], tokenizer, ["keys"], 0, FACTS)
    model(torch.tensor([early]), past_key_values=(cache := DynamicCache()), logits_to_keep=1)
    late, answers = ids[BEFORE : BEFORE + AFTER], []
    for item in tasks["keys"]:
        late += item.question + item.answer
        answers.append(slice(len(late) - len(item.answer) - 1, len(late) - 1))
    tokens = torch.tensor([late])
    for jump in args.jumps.split(","):
        positions = torch.arange(len(late))[None] + BEFORE + parse_size("a jump", jump, least=0)
        logits = model(tokens, position_ids=positions, past_key_values=deepcopy(cache)).logits[0]
        right = logits[:-1].argmax(1) == tokens[0, 1:]
        found = sum(bool(right[answer].all()) for answer in answers)
        print(f"after a jump of {jump}: {found} of {FACTS} facts found", flush=True)


if __name__ == "__main__":
    main()

"""Requests whose raw logits can be compared with those of transformers' own cache."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from transformers import GenerationMixin

from tests.helpers import relative_error

EXACT = {"format": "fp16", "budget": None}
GREEDY = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def scripted(ids, scores):
    """Both sides take the same tokens, whatever rounding does to a near tie."""
    return torch.zeros_like(scores).index_fill(1, ids.new_tensor([5 + ids.shape[1] % 50]), 1e4)


def settings(ids, new=3, **options):
    mask = {} if ids is None else {"attention_mask": (ids != 0).long()}
    return GREEDY | mask | {"max_new_tokens": new, "logits_processor": [scripted]} | options


@contextmanager
def counting(model):
    """The width of each call that the model really computes. A hook would stop all reuse."""
    widths, table, embed = [], model.get_input_embeddings().weight, torch.nn.functional.embedding

    def counted(ids, weight, *args, **kwargs):
        if weight is table:
            widths.append(ids.shape[1])
        return embed(ids, weight, *args, **kwargs)

    with patch.object(torch.nn.functional, "embedding", counted):
        yield widths


def ask(model, ids, **options):
    """Checks the answer. Returns its sequences, and how many prompt tokens were not computed."""
    with counting(model) as widths:
        out = model.generate(ids, **settings(ids, **options))
    stock = GenerationMixin.generate(model, ids, **settings(ids, **options))
    assert relative_error(torch.stack(out.logits), torch.stack(stock.logits)) < 5e-3
    return out.sequences, out.sequences.shape[1] - 1 - sum(widths)


def reused(model, ids, **options):
    return ask(model, ids, **options)[1]


def joined(*parts):
    """The first token of each later part is one that `prompt` never draws."""
    marked = [torch.cat([torch.ones(1, 1, dtype=torch.long), part[:, 1:]], 1) for part in parts[1:]]
    return torch.cat([parts[0], *marked], 1)

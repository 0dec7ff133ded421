"""Feeding tokens to a model, with any cache, on any release of transformers."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .cache import StreamingCache
from .identity import unwrapped
from .rotary import regime, rotary_changes, rotate_as
from .seams import install_rotary
from .traits import arguments_of, keyword_of


def cache_keyword(model: Any) -> str:
    """transformers is renaming this argument, and a model ignores the name that it lacks."""
    return keyword_of(type(unwrapped(model))) or "past_key_values"


def default_chunk(device: torch.device) -> int:
    """Tokens in one call of a prefill. A CPU gains nothing from more, and a GPU idles on fewer."""
    return 1024 if device.type == "cpu" else 8192


@torch.inference_mode()
def feed(
    model: Any,
    cache: Any,
    ids: Tensor | Sequence[int],
    *,
    keep: int = 1,
    chunk: int | None = None,
    total: int | None = None,
    attention_mask: Tensor | None = None,
    progress: Callable[[int], None] | None = None,
) -> Tensor:
    """Adds `ids` to the cache in chunks, and returns the last logits, [batch, keep, vocabulary].

    `total` is the length of the whole prompt, if more of it follows. `attention_mask` covers the
    cached tokens too. `progress` is told how many of `ids` are in, after each chunk.
    """
    device = model.device
    rows = torch.atleast_2d(torch.as_tensor(ids, dtype=torch.long, device=device))
    count, chunk = rows.shape[1], chunk or default_chunk(device)
    if count < 1 or keep < 1:
        raise ValueError(f"cannot feed {count} tokens and keep {keep}; both must be at least 1")
    fixed = {cache_keyword(model): cache, "use_cache": True}
    trims = "logits_to_keep" in arguments_of(type(unwrapped(model)))
    if attention_mask is not None:
        attention_mask = attention_mask.to(device)
        positions = (attention_mask.long().cumsum(1) - 1).clamp(min=0)[:, -count:]
    ours = isinstance(cache, StreamingCache)
    held = cache.contents.length if ours else 0
    if not ours and rotary_changes(model):
        held = int(cache.get_seq_length())
        install_rotary(model)
    total, kept = total or held + count, []
    with cache.contents.reading(total) if ours else nullcontext():
        for start in range(0, count, chunk):
            end = min(start + chunk, count)
            wanted = min(end - (count - keep), end - start)
            given: dict[str, Any] = {"logits_to_keep": max(wanted, 1)} if trims else {}
            if attention_mask is not None:
                given["attention_mask"] = attention_mask[:, : (end - count) or None]
                given["position_ids"] = positions[:, start:end]
            part, whole = rows[:, start:end], None
            if not ours and held + end < total and regime(model, total):
                whole = rotate_as(total, given, held + start, part)
            logits = model(input_ids=part, **fixed, **given).logits
            if whole:
                whole.check()
            if wanted > 0:
                kept.append(logits[:, -wanted:])
            if progress:
                progress(end)
    return kept[0] if len(kept) == 1 else torch.cat(kept, 1)

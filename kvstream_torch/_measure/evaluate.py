"""evaluate: what a setting loses against dense attention, on the caller's model and text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.files import StrPath
from .._base.options import Options, parse_size
from .._hf.altered import why_altered
from .._hf.identity import unwrapped
from .comparison import Evaluation, check_settings, compare
from .dense import run_dense
from .kept import KeptRuns
from .tasks import LEAST_ITEMS, MOST_ITEMS, parse_tasks, plant


def evaluate(
    model: Any,
    input_ids: Tensor | Sequence[int],
    tokens: int = 256,
    *,
    tasks: str | Sequence[str] = (),
    tokenizer: Any = None,
    seed: int = 0,
    split: bool = True,
    items: int | None = None,
    keep: StrPath | None = None,
    **options: Any,
) -> Evaluation:
    """Predicts the last `tokens` of one sequence through the cache and through dense attention.

    What comes before them is prefilled. `options` are StreamingCache's. `tasks` names some of keys,
    values, chain, counting and copying, or "all"; `tokenizer` and `seed` write their facts into the
    prompt, and `items` says how many. `split=False` saves the runs that fill `losses`. In the
    folder `keep`, a later call finds the prefills and the dense results of this one.
    """
    settings, names = [Options.parse(**options)], parse_tasks(tasks)
    tokens, seed = parse_size("tokens", tokens), parse_size("seed", seed, least=0, most=2**64 - 1)
    if items is not None:
        items = parse_size("items", items, LEAST_ITEMS, MOST_ITEMS)
    check_settings(model, settings)
    ids = _one_sequence(input_ids, model.get_input_embeddings().num_embeddings)
    if len(ids) < tokens + 2:
        raise ValueError(
            f"input_ids has {len(ids)} tokens, and scoring {tokens} after a prompt needs at least "
            f"{tokens + 2}; lower tokens, or pass a longer text"
        )
    if names and tokenizer is None:
        raise ValueError("tasks are written as text; pass the model's tokenizer as tokenizer=")
    if keep is not None and (reason := why_altered(unwrapped(model))):
        raise ValueError(f"{reason}, so a kept run could be stale; remove that, or leave out keep=")
    prompt, asked = plant(ids[: -tokens - 1], tokenizer, names, seed, items)
    kept = None if keep is None else KeptRuns(keep, model, prompt)
    dense = run_dense(model, prompt, ids[-tokens - 1 :], asked, kept=kept)
    (evaluation,) = compare(model, dense, settings, split, kept=kept)
    return evaluation


def _one_sequence(input_ids: object, vocabulary: int) -> list[int]:
    wanted = "input_ids must be one sequence of token ids, as tokenizer(text).input_ids is"
    try:
        ids = torch.as_tensor(input_ids)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{wanted}, not this {type(input_ids).__name__}") from None
    if (
        ids.shape[:-1] not in ((), (1,))
        or not ids.dim()
        or (ids.numel() and ids.is_floating_point())
    ):
        raise ValueError(f"{wanted}, not {ids.dtype} of shape {list(ids.shape)}")
    if ((ids < 0) | (ids >= vocabulary)).any():
        raise ValueError(
            f"input_ids has ids outside the model's vocabulary of {vocabulary}; use its tokenizer"
        )
    return ids.flatten().tolist()

"""The buffers that a step's kernels hand on to each other. Nothing in them outlasts the step."""

from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import tensor_bytes
from ..kernels.buffers import Call, Choice, Estimate, Misses, Past, Ranking, Selection, Step
from ..kernels.rule import GRADES, SPAN, room_for_pages, stretch_groups
from .store import Store

_SPLIT_CELLS = 128
_MAX_SPLITS = 32
_MAX_LATENT_SPLITS = 8  # each holds sums for every head, and blocks of heads fill a GPU too
_PARTS = ("estimate", "ranking", "choice", "call", "misses")  # of a Selection


class Scratch(WeakValueDictionary[tuple[Any, ...], Selection]):
    """A cache's buffers for steps of one token, by all that sizes them. Its layers run in turn, so
    those of one shape use the same. A size is freed when the last of them has outgrown it."""

    def __deepcopy__(self, memo: object) -> "Scratch":
        return Scratch()  # the copy may run on another thread


def allocate(
    store: Store, options: Options, step: Step, past: Past, entries: int, members: int, marked: int
) -> Selection:
    """For `members` query heads to a KV head, and a caller's indices with `marked` heads."""
    tokens = step.entries.shape[1] - 2
    budget, pages = options.limit, store.pages
    most = min(pages, room_for_pages(budget, store.layout.page)) if budget else pages
    called = min(pages, most * tokens)
    # The splits set the order of sums, so they may depend on the budget and nothing else.
    splits = _MAX_LATENT_SPLITS if store.layout.latent else _MAX_SPLITS
    splits = min(budget // _SPLIT_CELLS, splits) if budget else splits

    def per_pool(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(entries, store.heads, *shape, dtype=dtype, device=store.device)

    visible = None
    if options.selector is None:
        shape = (entries, marked, tokens, store.room)
        visible = torch.empty(shape, dtype=torch.uint8, device=store.device)
    rule = options.rule(store.layout)._replace(first_head=store.first_head)
    stretches = -(-store.table.shape[1] // stretch_groups(store.layout))
    scores, stretch_scores = (
        per_pool(tokens, members, count + 1 if budget else 1, dtype=torch.float32)
        for count in (pages, stretches)
    )
    weights, nearness = (per_pool(pages, dtype=torch.float32) for _ in range(2))
    boosts = per_pool(tokens, most, dtype=torch.float32)
    sums = store.layout.width + 2
    return Selection(
        rule,
        step,
        past,
        Estimate(scores, stretch_scores),
        Ranking(
            per_pool(tokens, pages + 2, dtype=torch.float32),
            per_pool(tokens, pages),
            per_pool(tokens, pages // SPAN + 1, GRADES),
            per_pool(tokens, pages),
        ),
        Choice(per_pool(tokens, most), boosts, per_pool(tokens), visible),
        Call(per_pool(called), per_pool(), per_pool(), weights, nearness),
        Misses(per_pool(called), per_pool()),
        partials=per_pool(tokens, splits + 1, members, sums, dtype=torch.float32),
    )


def leading(selection: Selection, entries: int) -> Selection:
    """Views of the buffers of the first entries."""

    def cut(part: Any) -> Any:
        tensors = {name: t for name, t in vars(part).items() if isinstance(t, Tensor)}
        return replace(part, **{name: tensor[:entries] for name, tensor in tensors.items()})

    return replace(cut(selection), **{name: cut(getattr(selection, name)) for name in _PARTS})


def scratch_bytes(selection: Selection) -> int:
    parts = selection, *(getattr(selection, name) for name in _PARTS)
    return tensor_bytes(*(value for part in parts for value in vars(part).values()))

import torch
from torch import Tensor

from ..buffers import Selection, StoreBuffers
from ..layout import COVERAGE_UNIT, FIRST, HISTORY, sealed_groups
from ..rule import (
    CALM_SPREAD,
    LEVEL_STEPS,
    MAX_DOUBT,
    MAX_FACTOR,
    PROBES,
    draw,
    emphasis_rate,
    most_pages,
    share_floor,
)
from .cells import cells_after, real_queries


def select(store: StoreBuffers, selection: Selection) -> None:
    """Chooses each query's pages in turn, then lists their union for one resolve call."""
    layout, rule, choice, call = store.layout, selection.rule, selection.choice, selection.call
    choice.counts.zero_()
    call.weights.zero_()
    call.nearness.zero_()
    union = torch.zeros_like(call.weights, dtype=torch.bool)
    for entry, row, token, cells in real_queries(selection.step):
        pages = sealed_groups(cells) * layout.group_pages
        history = selection.past.history[row, :, :pages]
        chosen = torch.ones_like(history, dtype=torch.bool)
        if choice.visible is not None:
            flags = choice.visible[entry, :, token, FIRST : FIRST + pages * layout.page]
            chosen &= flags.unflatten(1, (pages, layout.page)).bool().any(-1)
        weights = nearness = chosen.float()
        share, boosts = weights.new_ones(len(weights)), torch.zeros_like(weights)
        if 0 < rule.budget < cells:
            scores = selection.estimate.scores[entry, :, token]
            weights = softmax_mass(scores, pages)
            was_chosen = (history >> (cells - 1) % HISTORY & 1).bool()
            numbers = (
                torch.arange(pages).to(history),
                torch.arange(len(weights)).to(history)[:, None] + rule.first_head,
            )
            emphasis = (weights * emphasis_rate(pages, scores.shape[1])).clamp(min=1)
            drawn = weights * emphasis / draw(*numbers)
            ranks = torch.where(was_chosen, drawn * rule.stickiness, drawn)
            floor = scores.shape[1] * share_floor(rule.floor, pages) / _doubt(scores, pages)
            most = most_pages(rule.budget, cells, sealed_groups(cells), layout.page)
            quota = (ranks >= floor).sum(1, keepdim=True).clamp(min=rule.least).clamp(max=most)
            chosen = highest(ranks, quota)
            cut = ranks.where(chosen, torch.inf).amin(1, keepdim=True).clamp(min=1e-30)
            nearness = torch.where(chosen, 1, (drawn / cut).clamp(max=1))
            share = 1 - (weights * ~chosen).sum(-1) / scores.shape[1]
            boosts = _boosts(weights, emphasis, chosen, cut)
        bit = cells % HISTORY
        history ^= ((history >> bit & 1) ^ chosen.long()) << bit
        union[entry, :, :pages] |= chosen
        call.weights[entry, :, :pages].clamp_(min=weights * chosen)
        call.nearness[entry, :, :pages].clamp_(min=nearness)
        selection.past.coverage[row, :, 0] += (share * COVERAGE_UNIT).long()
        selection.past.coverage[row, :, 1] += 1
        _list(chosen, choice.pages[entry, :, token], choice.counts[entry, :, token])
        for head, own in enumerate(choice.boosts[entry, :, token]):
            own[: choice.counts[entry, head, token]] = boosts[head, chosen[head]]
    for entry in range(len(union)):
        _list(union[entry], call.pages[entry], call.counts[entry])
        call.sealed_counts[entry] = (
            sealed_groups(cells_after(selection.step, entry)) * layout.group_pages
        )


def softmax_mass(scores: Tensor, pages: int) -> Tensor:
    """[H, pages], summed over G. The window shares each softmax, so a head that mostly looks
    at the window has little say. A head with a NaN has none."""
    scores = torch.cat([scores[..., :pages], scores[..., -1:]], -1)
    mass = torch.exp2(scores - scores.amax(-1, keepdim=True))
    return (mass / mass.sum(-1, keepdim=True)).nan_to_num(0)[..., :pages].sum(1)


def highest(ranks: Tensor, count: Tensor | int) -> Tensor:
    """Flags for the `count` highest in each row, the earlier of equals first."""
    return ranks.argsort(descending=True, stable=True).argsort() < count


def _doubt(scores: Tensor, pages: int) -> Tensor:
    """[H, 1], the mean over G. A head with a NaN has the least."""
    spread = scores[..., torch.arange(PROBES) * pages // PROBES].std(-1, correction=0)
    return ((spread / CALM_SPREAD) ** 8).nan_to_num(1).clamp(1, MAX_DOUBT).mean(1, keepdim=True)


def _boosts(weights: Tensor, emphasis: Tensor, chosen: Tensor, cut: Tensor) -> Tensor:
    """[H, pages]: log2 of what raises each page to the level at which the chosen ones, raised,
    make up for the weight that was left out."""
    left_out, level = (weights * ~chosen).sum(1, keepdim=True), cut
    for _ in range(LEVEL_STEPS):
        light = chosen & (weights * emphasis <= level)
        shared = left_out + (weights * light).sum(1, keepdim=True)
        shares = (light / emphasis).sum(1, keepdim=True)
        level = shared / shares.where(shares > 0, 1)
    return (level / (weights * emphasis).clamp(min=1e-30)).clamp(1, MAX_FACTOR).log2()


def _list(flags: Tensor, pages: Tensor, counts: Tensor) -> None:
    for head, head_flags in enumerate(flags):
        found = head_flags.nonzero()[:, 0]
        pages[head, : len(found)] = found
        counts[head] = len(found)

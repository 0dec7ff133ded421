"""How far apart a replay puts the policies and, where it hardly can, why and what would."""

from collections.abc import Iterable
from typing import Any

from .replayer import Replayer

_CLEAR = 0.05  # the share of the worst policy's misses that the best must save, for a clear result
_JUDGES = ("clock", "lrfu", "oracle")  # of other sizes; a user's own policy may be slow


def verdict(replayer: Replayer) -> dict[str, Any]:
    """`text` is for people. Where the result is not `clear`, `clearer_resident` is the size of pool
    that tells policies apart best, or None if this trace has no better one."""
    gap = _gap(replayer, replayer.slots, replayer.policies)
    sentences, clearer = [_comparison(replayer)] if gap else [], None
    if gap < _CLEAR:
        verb = "can hardly" if gap else "cannot"
        sentences.append(f"This replay {verb} tell policies apart: {_cause(replayer)}.")
        clearer = _clearer_slots(replayer)
        if replayer.lookups and clearer is None:
            sentences.append(
                "No other size of pool does better. That takes calls whose pages come and go, as "
                "in a long answer after a context several times the budget."
            )
    return {
        "text": " ".join(sentences),
        "clear": gap >= _CLEAR,
        "clearer_resident": clearer and clearer * replayer.page,
    }


def _gap(replayer: Replayer, slots: int, policies: Iterable[str]) -> float:
    misses = [replayer.misses(name, slots) for name in policies]
    return 1 - min(misses) / max(misses) if replayer.lookups else 0.0


def _comparison(replayer: Replayer) -> str:
    """Of the live policies, the user's own, and the best possible."""
    clock, parts = replayer.misses("clock", replayer.slots), []
    for name in ("lrfu", *replayer.custom, "oracle"):
        change = replayer.misses(name, replayer.slots) / clock - 1
        amount = f"{abs(change):.1%}" if abs(change) >= 0.001 else "under 0.1%"
        difference = f"{amount} {'more' if change > 0 else 'less'}" if change else "as often"
        parts.append(f"{name} misses {difference}")
    return f"Against clock, {', '.join(parts[:-1])}, and {parts[-1]}."


def _cause(replayer: Replayer) -> str:
    if not replayer.lookups:
        return "the trace has no calls, since its context was too short to fill a page"
    if replayer.slots >= replayer.most_pages:
        cells = replayer.most_pages * replayer.page
        return f"no pool is asked for more than {cells:,} cells in all, so none evicts a page"
    misses, overflows = replayer.run("clock", replayer.slots).sum(0).tolist()
    if replayer.slots <= replayer.widest and 2 * replayer.unique < misses + 2 * overflows:
        cells = replayer.widest * replayer.page
        return f"a call asks for up to {cells:,} cells, which fill the pool and leave no choice"
    if 2 * replayer.unique >= misses:
        return f"{replayer.unique / misses:.0%} of the misses are compulsory"
    return "even the oracle finds no better pages to evict"


def _clearer_slots(replayer: Replayer) -> int | None:
    """A size at which the two live policies differ comes first."""

    def clarity(slots: int) -> tuple[bool, float]:
        return _gap(replayer, slots, _JUDGES[:2]) > 0, _gap(replayer, slots, _JUDGES)

    best = max([replayer.slots, *replayer.sizes], key=clarity)
    return None if best == replayer.slots else best

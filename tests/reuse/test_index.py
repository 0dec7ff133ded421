"""The radix tree, against a search of every sequence."""

import random

import numpy as np
import pytest

from kvstream_torch._reuse import index
from kvstream_torch._reuse.index import PrefixIndex
from kvstream_torch._reuse.prefix import Prefix, thinned
from kvstream_torch._reuse.scope import Scope

SCOPE = Scope({}, {})


def sequence(tokens, stops=None):
    checkpoints = None if stops is None else {stop: stop for stop in (*stops, len(tokens))}
    return Prefix(SCOPE, np.array(tokens, np.int32), checkpoints)


def common(a, b):
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


@pytest.mark.parametrize("stateful", [False, True])
def test_it_finds_what_a_search_finds_in_any_order_of_adding(stateful):
    rng, tree, kept = random.Random(0), PrefixIndex(), {}

    def tokens():
        start = rng.choice([(), *kept])[: rng.randrange(12)]
        return (*start, *rng.choices(range(3), k=rng.randint(1, 5)))

    for _ in range(600):
        if len(kept) > rng.randrange(40):
            tree.remove(kept.pop(rng.choice(list(kept))))
        elif (new := tokens()) not in kept:
            stops = [stop for stop in range(1, len(new)) if rng.random() < 0.2]
            tree.add(kept.setdefault(new, sequence(new, stops if stateful else None)))
        asked = np.array(tokens(), np.int32)
        shares = {each: common(each.tokens, asked) for each in kept.values()}
        reaches = [
            stop
            for each, shared in shares.items()
            for stop in each.checkpoints or [shared]
            if stop <= shared
        ]
        if (match := tree.find(SCOPE, asked)) is None:
            assert not any(shares.values())
            continue
        assert (match.shared, match.reach) == (max(shares.values()), max(reaches, default=0))
        serving = [each for each, shared in shares.items() if shared >= match.reach]
        assert match.prefix is min(serving, key=lambda each: each.rank)
        if stateful and match.reach:
            assert match.reach in match.holder.checkpoints and shares[match.holder] >= match.reach


def test_a_lookup_compares_no_more_among_many_sequences(monkeypatch):
    rng, tree, compare, counts = np.random.default_rng(0), PrefixIndex(), index.common_length, []
    system = rng.integers(50_000, size=30)

    def another():
        return sequence(np.concatenate([system, rng.integers(50_000, size=150)]))

    def counted(ours, theirs):
        counts[-1] += 1
        return compare(ours, theirs)

    for more in (100, 2900):
        for _ in range(more):
            tree.add(another())
        counts.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(index, "common_length", counted)
            for _ in range(20):
                assert tree.find(SCOPE, another().tokens).reach >= 30
    assert 20 <= counts[1] <= 1.5 * counts[0]


def test_a_checkpoint_that_serves_many_outlives_newer_ones():
    serves = dict.fromkeys(range(100, 3000, 100), 1) | {100: 9, 200: 9, 300: 2}
    assert thinned(serves) == [200, 300, *range(2400, 3000, 100)]

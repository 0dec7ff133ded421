"""A radix tree of the kept sequences, which finds how far any of them can serve a new prompt.

A lookup costs by the prompt's length, however many sequences are kept. Tokens are compared, never
only their hashes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

import numpy as np

from .prefix import AnyPrefix, thinned
from .scope import Scope


@dataclass(eq=False, slots=True)
class _Node:
    """A place where sequences part or end, or where one has a checkpoint."""

    edge: np.ndarray  # the tokens since its parent
    end: int  # all the tokens up to here
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their edge's first token
    prefix: Any = None  # the sequence that ends here
    holders: dict[Any, None] = field(default_factory=dict)  # those with a checkpoint here
    count: int = 0  # sequences that end here or below
    shortest: Any = None  # of those. A cut of it loses the least


class _Path(NamedTuple):
    nodes: list[_Node]  # from the root. The tokens may leave the last one's edge partway
    shared: int

    def passed(self) -> list[_Node]:
        return [node for node in self.nodes if node.end <= self.shared]


class Match(NamedTuple, Generic[AnyPrefix]):
    prefix: AnyPrefix
    shared: int  # the most leading tokens that any sequence has in common with the prompt
    reach: int  # where the prompt can resume
    holder: AnyPrefix | None  # a sequence that has a checkpoint at `reach`, if one is needed


class PrefixIndex(Generic[AnyPrefix]):
    """The same sequences give the same answers, in whichever order they were added."""

    def __init__(self) -> None:
        # By tenant, so that no lookup's time depends on another's prompts, and by scope's digest.
        self._trees: dict[str | None, dict[bytes, tuple[Scope, _Node]]] = {}

    def find(self, scope: Scope, tokens: np.ndarray) -> Match[AnyPrefix] | None:
        """None if no sequence shares a token."""
        trees = [each for owner in scope.served_by for each in self._trees.get(owner, {}).values()]
        roots = [root for kept, root in trees if kept.makes_keys_as(scope)]
        paths = [path for root in roots if (path := _walk(root, tokens)).shared]
        return max(map(_match, paths), key=_preference, default=None)

    def checkpoints_for(self, new: AnyPrefix) -> dict[int, Any]:
        """Those worth keeping with a new sequence, among its own and earlier ones on its way."""
        path, known = self._path(new), dict(new.checkpoints or {})
        for node in path.passed():
            if node.holders:
                known[node.end] = next(iter(node.holders)).checkpoints[node.end]
        ends = np.array([node.end for node in path.nodes])
        replaced = np.cumsum([n.end <= path.shared and bool(n.prefix) for n in path.nodes[::-1]])
        others = [n.count - gone for n, gone in zip(path.nodes, replaced[::-1], strict=True)]
        serves = {
            stop: 1 + int(others[ends.searchsorted(stop)] if stop <= path.shared else 0)
            for stop in known
        }
        return {stop: known[stop] for stop in thinned(serves)}

    def covering(self, new: AnyPrefix) -> AnyPrefix | None:
        """A kept sequence that makes the new one needless."""
        path = self._path(new)
        stops = {node.end for node in path.passed() if node.holders}
        covered = path.shared == len(new.tokens) and stops >= set(new.checkpoints or ())
        return path.nodes[-1].shortest if covered else None

    def has(self, new: AnyPrefix) -> bool:
        """Whether a kept sequence of its scope has the same tokens."""
        return any(len(old.tokens) == len(new.tokens) for old in self.continued_by(new))

    def continued_by(self, new: AnyPrefix) -> list[AnyPrefix]:
        """The kept sequences that the new one begins with, and so replaces."""
        return [node.prefix for node in self._path(new).passed() if node.prefix]

    def add(self, prefix: AnyPrefix) -> None:
        """No kept sequence of its scope may have the same tokens."""
        tokens, stops = prefix.tokens, prefix.checkpoints or {}
        tree = prefix.scope, _Node(tokens[:0].copy(), 0)
        trees = self._trees.setdefault(prefix.scope.tenant, {})
        root = trees.setdefault(prefix.scope.digest, tree)[1]
        for node in _lay(root, tokens, sorted({*stops, len(tokens)})):
            node.count += 1
            node.shortest = min(node.shortest or prefix, prefix, key=_rank)
            if node.end in stops:
                node.holders[prefix] = None
        node.prefix = prefix

    def remove(self, prefix: AnyPrefix) -> None:
        nodes = self._path(prefix).nodes
        nodes[-1].prefix = None
        for depth in reversed(range(len(nodes))):
            node = nodes[depth]
            node.count -= 1
            node.holders.pop(prefix, None)
            if node.shortest is prefix:
                below = (child.shortest for child in node.children.values())
                node.shortest = node.prefix or min(below, key=_rank, default=None)
            if depth:
                _prune(nodes[depth - 1], node)
        if not nodes[0].count:
            del self._trees[prefix.scope.tenant][prefix.scope.digest]
            if not self._trees[prefix.scope.tenant]:
                del self._trees[prefix.scope.tenant]

    def _path(self, prefix: AnyPrefix) -> _Path:
        tree = self._trees.get(prefix.scope.tenant, {}).get(prefix.scope.digest)
        return _walk(tree[1] if tree else _Node(prefix.tokens[:0], 0), prefix.tokens)


def _walk(root: _Node, tokens: np.ndarray) -> _Path:
    nodes, shared = [root], 0
    while shared == nodes[-1].end < len(tokens):
        if (child := nodes[-1].children.get(int(tokens[shared]))) is None:
            break
        nodes.append(child)
        shared += common_length(child.edge, tokens[shared:])
    return _Path(nodes, shared)


def _lay(node: _Node, tokens: np.ndarray, stops: list[int]) -> Iterator[_Node]:
    """The nodes along the tokens, with one made at each of the ascending `stops`."""
    yield node
    for stop in stops:
        while node.end < stop:
            rest = tokens[node.end : stop]
            child = node.children.get(first := int(rest[0])) or _Node(rest.copy(), stop)
            if (same := common_length(child.edge, rest)) < len(child.edge):
                lower, edge = child, child.edge
                child = _Node(edge[:same].copy(), node.end + same, {int(edge[same]): lower})
                child.count, child.shortest = lower.count, lower.shortest
                lower.edge = edge[same:].copy()
            node.children[first] = child
            yield (node := child)


def _prune(parent: _Node, node: _Node) -> None:
    """Takes out a node that no longer marks anything."""
    first = int(node.edge[0])
    if not node.count:
        del parent.children[first]
    elif len(node.children) == 1 and not (node.prefix or node.holders):
        (child,) = node.children.values()
        child.edge = np.concatenate([node.edge, child.edge])
        parent.children[first] = child


def _match(path: _Path) -> Match[Any]:
    if (nearest := path.nodes[-1].shortest).checkpoints is None:
        return Match(nearest, path.shared, path.shared, None)
    node = next((node for node in reversed(path.passed()) if node.holders), path.nodes[0])
    return Match(node.shortest, path.shared, node.end, next(iter(node.holders), None))


def common_length(ours: np.ndarray, theirs: np.ndarray) -> int:
    length = min(len(ours), len(theirs))
    differs = ours[:length] != theirs[:length]
    return int(differs.argmax()) if differs.any() else length


def _rank(prefix: Any) -> tuple[int, int]:
    return prefix.rank


def _preference(match: Match[Any]) -> tuple[int, bool, int]:
    return match.reach, match.prefix.scope.tenant is not None, match.shared

"""Tasks in the style of RULER: facts planted in a text, and questions that need them.

A question is the opening of its answer, so that it suits a small model with no chat template. To
add a task, write one function and name it in `_WRITERS`.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import product
from random import Random
from typing import Any, NamedTuple

from .._base.options import parse_choice

COPYING = "copying"
TASKS = ("keys", "values", "chain", "counting", COPYING)
LEAST_ITEMS, MOST_ITEMS = 4, 128

_DEFAULT_ITEMS = (64, 32, 16)  # the first whose facts take at most a quarter of the prompt
_CUE, _COPIED = 12, 3  # tokens of a passage that are given, and that must follow
_VOTES = 5  # for the winner, against one

_PLACES = """harbour museum library station factory airport theatre bakery hospital stadium castle
    garden market temple bridge school prison palace orchard quarry chapel college gallery hotel
    laundry mill nursery pharmacy shipyard tavern vineyard zoo"""
_CITIES = """Oslo Lima Cairo Dublin Madrid Sydney Tokyo Boston Geneva Nairobi Lisbon Toronto Seoul
    Denver Athens Delhi Prague Havana Manila Dakar Zurich Quito Naples Osaka Perth Riga Tunis
    Bergen Dallas Hanoi Porto Munich"""
_PEOPLE = """Alice Brian Carol Dennis Emma Frank Grace Harry Irene Jack Karen Leo Molly Nick Olivia
    Paul Rachel Sam Tina Victor Wendy Adam Betty Carl Diana Eric Fiona Gary Hannah Ian Julia
    Kevin"""
_ANIMALS = """tiger eagle shark camel otter raven zebra whale panda moose lemur heron bison gecko
    koala llama badger beaver cobra donkey ferret giraffe hamster jaguar lobster monkey ostrich
    parrot rabbit salmon turtle walrus"""
_CROPS = """apple banana carrot cherry coffee cotton garlic ginger grape lemon mango melon olive
    onion peach pepper potato radish rice spinach tomato walnut wheat barley almond cabbage celery
    coconut lentil papaya pumpkin turnip"""
_SHIPS = """Aurora Neptune Falcon Comet Zephyr Orion Triton Meteor Atlas Beacon Cyclone Dolphin
    Eclipse Fortune Galaxy Horizon Jupiter Liberty Mermaid Nomad Odyssey Phoenix Rainbow Saturn
    Tempest Unity Viking Wanderer Amber Bounty Courage Diamond"""
_KEYS = {
    "The special magic number for {} is": _CITIES,
    "The locker of {} has the code": _PEOPLE,
    "The tag on the {} reads": _ANIMALS,
    "The order for {} has the reference": _CROPS,
}


class Item(NamedTuple):
    """Token ids. An answer is right when greedy decoding gives exactly these."""

    question: list[int]
    answer: list[int]
    depth: float  # where the fact that holds the answer starts: 0 at the prompt's start, 1 its end


class _Question(NamedTuple):
    opening: str
    answer: str
    fact: str  # the one that holds the answer


class _Script(NamedTuple):
    facts: list[str]  # in the order that the text will have them
    questions: list[_Question]


def parse_tasks(given: str | Iterable[str]) -> list[str]:
    """From a list, or from text with commas."""
    listed = given.split(",") if isinstance(given, str) else list(given)
    if "needles" in listed:
        raise ValueError("the task 'needles' has been removed; 'keys' asks for such facts")
    names = [parse_choice("each of tasks", name, (*TASKS, "all")) for name in listed]
    return list(dict.fromkeys(n for name in names for n in (TASKS if name == "all" else [name])))


def plant(
    prompt: list[int], tokenizer: Any, names: Collection[str], seed: int, items: int | None = None
) -> tuple[list[int], dict[str, list[Item]]]:
    """A prompt of the same length with the facts of all these tasks, and each task's items.

    keys gets `items` of them, copying half as many, and values, chain and counting a quarter.
    """

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    for count in (items,) if items else _DEFAULT_ITEMS:
        written = (name for name in names if name != COPYING)
        scripts = {name: _WRITERS[name](Random(f"{name} {seed}"), count) for name in written}
        # An empty fact is a passage to copy: the text stays, and no other cuts into it.
        lists = [script.facts for script in scripts.values()]
        facts = _interleaved(lists + [[""] * (count // 2)] * (COPYING in names))
        pieces = [encode(f"\n{fact}\n") if fact else [] for fact in facts]
        sizes = [len(piece) or _CUE + _COPIED for piece in pieces]
        if 4 * sum(sizes) <= len(prompt):
            break
    if len(prompt) < (least := sum(sizes) + len(sizes) + 1):
        raise ValueError(
            f"the facts and passages of {', '.join(names)} need a context of {least} tokens or "
            f"more, not {len(prompt)}; use a longer context, or fewer tasks or items"
        )
    prompt, depths = list(prompt), {}
    tasks: dict[str, list[Item]] = {name: [] for name in names}
    for start, fact, piece in zip(_evenly(sizes, len(prompt)), facts, pieces, strict=True):
        prompt[start : start + len(piece)] = piece
        depths[fact] = start / len(prompt)
        if not piece:
            passage = prompt[start : start + _CUE + _COPIED]
            cue = encode("\n\nFrom the text above:\n") + passage[:_CUE]
            tasks[COPYING].append(Item(cue, passage[_CUE:], depths[fact]))
    for name, script in scripts.items():
        for opening, answer, fact in script.questions:
            asked, whole = encode(f"\n{opening}"), encode(f"\n{opening} {answer}")
            tasks[name].append(Item(asked, whole[len(asked) :], depths[fact]))
    for name in tasks:  # or the order of the questions would hint at answers
        Random(seed).shuffle(tasks[name])
    return prompt, tasks


def _interleaved(lists: list[list[str]]) -> list[str]:
    """One list, through which each of these is evenly spread."""
    by_depth = (((i + 0.5) / len(own), fact) for own in lists for i, fact in enumerate(own))
    return [fact for _, fact in sorted(by_depth)]


def _evenly(sizes: list[int], length: int) -> list[int]:
    """Where pieces of these sizes start, with equal stretches of text around them."""
    text = length - sum(sizes)
    return [sum(sizes[:n]) + (n + 1) * text // (len(sizes) + 1) for n in range(len(sizes))]


def _numbers(rng: Random, count: int) -> list[str]:
    return [str(number) for number in rng.sample(range(10000, 100000), count)]


def _numbered(rng: Random, openings: list[str]) -> _Script:
    pairs = zip(openings, _numbers(rng, len(openings)), strict=True)
    questions = [_Question(opening, number, f"{opening} {number}.") for opening, number in pairs]
    return _Script([question.fact for question in questions], questions)


def _keys(rng: Random, items: int) -> _Script:
    """Four kinds of look-alike fact: each key's number is a distractor for the others."""
    kinds = [
        [form.format(key) for key in rng.sample(keys.split(), MOST_ITEMS // 4)]
        for form, keys in _KEYS.items()
    ]
    return _numbered(rng, [opening for row in zip(*kinds, strict=True) for opening in row][:items])


def _values(rng: Random, items: int) -> _Script:
    """Three values of one key, far apart. Two are given, so the answer has only one order."""
    ships = rng.sample(_SHIPS.split(), items // 4)
    script = _numbered(rng, [f"The ship {ship} carries crate" for ship in ships * 3])
    questions = []
    for index in range(len(ships)):
        first, second, third = script.questions[index :: len(ships)]
        opening = f"{first.fact}\n{second.fact}\n{third.opening}"
        questions.append(third._replace(opening=opening))
    return _Script(script.facts, questions)


def _chain(rng: Random, items: int) -> _Script:
    """A variable gets a number, and much later another gets that variable."""
    letters = product("BDFGKLMNPRSTVZ", "AEIOU", "BDGKMPXZ")
    names = rng.sample(["".join(name) for name in letters], items // 4 * 2)
    firsts = _numbered(rng, [f"VAR {source} =" for source in names[::2]])
    questions, links = [], []
    for source, copy, first in zip(names[::2], names[1::2], firsts.questions, strict=True):
        links.append(f"VAR {copy} = VAR {source}")
        questions.append(_Question(f"VAR {copy} =", f"VAR {source}\n{first.fact[:-1]}", first.fact))
    return _Script(firsts.facts + rng.sample(links, len(links)), questions)


def _counting(rng: Random, items: int) -> _Script:
    """Which of two names occurs far more often. Small models cannot say how often."""
    script = _Script([], [])
    for place in rng.sample(_PLACES.split(), items // 4):
        opening, (winner, loser) = f"A vote at the {place} goes to", rng.sample(_PEOPLE.split(), 2)
        script.facts.extend(f"{opening} {name}." for name in [winner] * _VOTES + [loser])
        script.questions.append(_Question(opening, winner, f"{opening} {winner}."))
    rng.shuffle(script.facts)
    return script


_WRITERS: dict[str, Callable[[Random, int], _Script]] = {
    "keys": _keys,
    "values": _values,
    "chain": _chain,
    "counting": _counting,
}

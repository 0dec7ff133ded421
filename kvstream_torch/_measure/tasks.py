"""Tasks in the style of RULER: facts planted in a text, and questions that need them.

Each question ends with the opening of its answer, so that it suits a small model with no chat
template. To add a task, write one function and name it in `_WRITERS`.
"""

from collections.abc import Callable, Collection, Iterable
from random import Random
from typing import Any, NamedTuple

from .._base.options import parse_choice

NEEDLES, COPYING = "needles", "copying"
TASKS = ("keys", "values", "chain", "counting", COPYING)

_ITEMS = 16
_CUE, _COPIED = 12, 20  # tokens of a passage that are given, and that must follow
_COPY = "\n\nHere is a passage from the text above, word for word:\n"

_PLACES = "harbour museum library station factory airport theatre bakery hospital stadium"
_PLACES += " castle garden market temple bridge school"
_CITIES = "Oslo Lima Cairo Dublin Madrid Sydney Tokyo Boston Geneva Nairobi Lisbon Toronto Seoul"
_CITIES += " Denver Athens Delhi"
_PEOPLE = "Alice Brian Carol Dennis Emma Frank Grace Harry Irene Jack Karen Leo Molly Nick Olivia"
_PEOPLE += " Paul Rachel Sam Tina Victor Wendy Adam Betty Carl Diana Eric Fiona Gary Hannah Ian"
_PEOPLE += " Julia Kevin"
_ANIMALS = "tiger eagle shark camel otter raven zebra whale panda moose lemur heron bison gecko"
_ANIMALS += " koala llama"
_SHIPS = "Aurora Neptune Falcon Comet Zephyr Orion Triton Meteor"


class Item(NamedTuple):
    """Token ids. An answer is right when greedy decoding gives exactly these."""

    question: list[int]
    answer: list[int]


class _Script(NamedTuple):
    facts: list[str]  # in the order that the text will have them
    questions: list[tuple[str, str]]  # and their answers


def parse_tasks(given: str | Iterable[str]) -> list[str]:
    """From a list, or from text with commas."""
    listed = given.split(",") if isinstance(given, str) else given
    names = [parse_choice("each of tasks", name, (*TASKS, NEEDLES, "all")) for name in listed]
    return list(dict.fromkeys(n for name in names for n in (TASKS if name == "all" else [name])))


def plant(
    prompt: list[int], tokenizer: Any, names: Collection[str], seed: int
) -> tuple[list[int], dict[str, list[Item]]]:
    """A prompt of the same length with the facts of all these tasks, and each task's items."""

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    def item(question: str, answer: str) -> Item:
        asked, whole = encode(question), encode(f"{question} {answer}")
        return Item(asked, whole[len(asked) :])

    scripts = {name: _WRITERS[name](Random(f"{name} {seed}")) for name in names if name != COPYING}
    # An empty piece is a passage to copy: the text stays, and no fact cuts into it.
    lists = [[encode(f"\n{fact}\n") for fact in script.facts] for script in scripts.values()]
    lists += [[[]] * _ITEMS] * (COPYING in names)
    by_depth = (((i + 0.5) / len(own), piece) for own in lists for i, piece in enumerate(own))
    pieces = [piece for _, piece in sorted(by_depth)]
    sizes = [len(piece) or _CUE + _COPIED for piece in pieces]
    if len(prompt) < (least := sum(sizes) + len(sizes) + 1):
        raise ValueError(
            f"the facts and passages of {', '.join(names)} need a context of {least} tokens or "
            f"more, not {len(prompt)}; use a longer context, or fewer tasks"
        )
    tasks = {name: [item(*pair) for pair in script.questions] for name, script in scripts.items()}
    prompt = list(prompt)
    for start, piece in zip(_evenly(sizes, len(prompt)), pieces, strict=True):
        prompt[start : start + len(piece)] = piece
        if not piece:
            passage = prompt[start : start + _CUE + _COPIED]
            copying = Item(encode(_COPY) + passage[:_CUE], passage[_CUE:])
            tasks.setdefault(COPYING, []).append(copying)
    for name in tasks.keys() - {NEEDLES}:  # or the order of the questions would hint at answers
        Random(seed).shuffle(tasks[name])
    return prompt, {name: tasks[name] for name in names}


def _evenly(sizes: list[int], length: int) -> list[int]:
    """Where pieces of these sizes start, with equal stretches of text around them."""
    text = length - sum(sizes)
    return [sum(sizes[:n]) + (n + 1) * text // (len(sizes) + 1) for n in range(len(sizes))]


def _numbers(rng: Random, count: int) -> list[str]:
    return [str(number) for number in rng.sample(range(10000, 100000), count)]


def _asking(question: str, opening: str, answer: str) -> tuple[str, str]:
    return f"\n\nQuestion: {question}\nAnswer: {opening}", answer


def _needles(rng: Random) -> _Script:
    """Twelve look-alike facts, each asked by its own opening."""
    openings = [f"The secret code of the {place} is" for place in _PLACES.split()[:12]]
    pairs = list(zip(openings, _numbers(rng, len(openings)), strict=True))
    return _Script([f"{o} {code}." for o, code in pairs], [(f"\n{o}", code) for o, code in pairs])


def _keys(rng: Random) -> _Script:
    """Look-alike facts: each key's number is a distractor for the others."""
    script = _Script([], [])
    for city, number in zip(_CITIES.split(), _numbers(rng, _ITEMS), strict=True):
        opening = f"The special magic number for {city} is"
        script.facts.append(f"{opening} {number}.")
        question = f"What is the special magic number for {city} in the text above?"
        script.questions.append(_asking(question, opening, number))
    return script


def _values(rng: Random) -> _Script:
    """Three values of one key, far apart. Two are given, so the answer has only one order."""
    ships = _SHIPS.split()
    numbers = _numbers(rng, 3 * len(ships))
    facts = [
        f"The ship {ship} carries crate {number}."
        for ship, number in zip(ships * 3, numbers, strict=True)
    ]
    questions = []
    for index, ship in enumerate(ships):
        first, second, third = numbers[index :: len(ships)]
        opening = f"The ship {ship} carries crate {first}, crate {second} and crate"
        questions.append(_asking(f"Which three crates does the ship {ship} carry?", opening, third))
    return _Script(facts, questions)


def _chain(rng: Random) -> _Script:
    """A variable gets a number, and much later another gets that variable."""
    names = rng.sample(_ANIMALS.split(), _ITEMS)
    sources, copies = names[::2], names[1::2]
    chains = list(zip(sources, copies, _numbers(rng, len(sources)), strict=True))
    facts = [f"VAR {source} = {number}" for source, _, number in chains]
    facts += [f"VAR {copy} = VAR {source}" for source, copy, _ in rng.sample(chains, len(chains))]
    questions = [
        _asking(
            f"Follow the assignments above. Which number does VAR {copy} hold?",
            f"VAR {copy} =",
            f"VAR {source} = {number}",
        )
        for source, copy, number in chains
    ]
    return _Script(facts, questions)


def _counting(rng: Random) -> _Script:
    """Which of two names occurs more often. Small models cannot say how often."""
    people = rng.sample(_PEOPLE.split(), 2 * _ITEMS)
    script = _Script([], [])
    for place, winner, loser in zip(_PLACES.split(), people[::2], people[1::2], strict=True):
        opening = f"A vote for head of the {place} goes to"
        script.facts.extend(f"{opening} {name}." for name in (winner, winner, winner, loser))
        question = f"Who has the most votes for head of the {place}?"
        script.questions.append(
            _asking(question, f"The vote for head of the {place} goes to", winner)
        )
    rng.shuffle(script.facts)
    return script


_WRITERS: dict[str, Callable[[Random], _Script]] = {
    NEEDLES: _needles,
    "keys": _keys,
    "values": _values,
    "chain": _chain,
    "counting": _counting,
}

"""Fitting a conversation to a chat template, so that the model gets every message, in its place.

Templates refuse some orders of messages, and leave others out in silence. Each such order has a
sample here. Where the template does not keep the sample, the first rewrite that helps is used.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from ..._text.template import Template
from .calls import HARMONY
from .history import Turn, aside, is_said, joined, tucked
from .style import SAMPLE_TOOL, Style

Rewrite = Callable[[list[Turn]], list[Turn]]

_LABEL = re.compile(r"zq\d+qz")


class Fitting:
    """`with_tools` says whether the conversations offer tools, which templates write apart."""

    def __init__(self, template: Template, style: Style, with_tools: bool) -> None:
        self._template, self._tools = template, [SAMPLE_TOOL] * with_tools
        self._rewrites: list[Rewrite] = []  # a later one may leave work for those found before it
        reads_parts = re.search(r"""\[['"]thinking""", template.source)
        if style.thinking and style.thinking.in_content and reads_parts:
            self._rewrites.append(_reasoning_in_content)
        for samples, *rewrites in _CASES:
            if style.calls is HARMONY and _words_apart in rewrites:
                rewrites.remove(_words_apart)  # they would be a final answer, and end its reasoning
            known = [each for each in samples.split() if style.calls or "t" not in each]
            if not self._keeps(known):
                self._rewrites += [each for each in rewrites if self._keeps(known, each)][:1]

    def fitted(self, turns: list[Turn], variables: Mapping[str, Any]) -> list[Turn]:
        """Raises ValueError if the template would still leave out a message."""
        labels = [turn["content"] and f"zq{i}qz" for i, turn in enumerate(turns)]
        labelled = [turn | {"content": label} for turn, label in zip(turns, labels, strict=True)]
        shown = set(_LABEL.findall(self._written(self._rewritten(labelled), variables)))
        for turn, label in zip(turns, labels, strict=True):
            if label and label not in shown:
                raise ValueError(
                    f"the model's chat template would leave out the {turn['role']} message that "
                    f"begins {turn['content'][:40]!r}; put its text in another message"
                )
        return self._rewritten(turns)

    def _rewritten(self, turns: list[Turn]) -> list[Turn]:
        for rewrite in reversed(self._rewrites):
            turns = rewrite(turns)
        return turns

    def _written(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        return "".join(self._template.prompt(turns, self._tools, variables))

    def _keeps(self, samples: Sequence[str], rewrite: Rewrite = list) -> bool:
        """Whether every text and call comes out once, in order, and within a turn."""
        for sample in samples:
            turns = self._rewritten(rewrite(_sample(sample)))
            try:
                text = self._written(turns, {})
            except ValueError:
                return False
            given = str([(turn["content"], turn.get("tool_calls")) for turn in turns])
            if _LABEL.findall(text) != _LABEL.findall(given):
                return False
            if [turn["role"] for turn in turns[:3]] == ["user", "assistant", "assistant"]:
                opened, between = _LABEL.split(text)[1:3]
                closing = opened.partition("\n")[0]
                if closing and between.startswith(closing) and not between.startswith(opened):
                    return False  # it closes the first answer, and opens no second
        return True


def _sample(letters: str) -> list[Turn]:
    """system, user, assistant, empty answer, call, words with a call, pair of calls, tool."""
    labels, turns = (f"zq{i}qz" for i in count()), list[Turn]()
    numbers: list[str] = []
    name = SAMPLE_TOOL["function"]["name"]
    for letter in letters:
        role = {"s": "system", "u": "user", "t": "tool"}.get(letter, "assistant")
        turn: Turn = {"role": role, "content": "" if letter in "ecp" else next(labels)}
        if letter in "cwp":
            numbers = [f"call{len(turns):04}{i}" for i in range(1 + (letter == "p"))]
            functions = ({"name": name, "arguments": {"place": next(labels)}} for _ in numbers)
            turn["tool_calls"] = [
                {"id": number, "type": "function", "function": function}
                for number, function in zip(numbers, functions, strict=True)
            ]
        elif letter == "t":
            turn |= {"tool_call_id": numbers.pop(0), "name": name}
        turns.append(turn)
    return turns


def _instructions_to_user(turns: list[Turn]) -> list[Turn]:
    first, *rest = turns
    if first["role"] != "system":
        return turns
    if rest and rest[0]["role"] == "user":
        first = joined(first, rest.pop(0))
    return [first | {"role": "user"}, *rest]


def _merged(role: str, turns: list[Turn]) -> list[Turn]:
    """Neighbours of that role become one. A system message is merged only at the start."""
    merged = turns[:1]
    for turn in turns[1:]:
        alike = turn["role"] == merged[-1]["role"] == role and "tool_calls" not in turn | merged[-1]
        is_due = alike and (role != "system" or len(merged) == 1)
        merged.append(joined(merged.pop(), turn) if is_due else turn)
    return merged


def _opened_by_user(turns: list[Turn]) -> list[Turn]:
    at = _instructions(turns)
    if turns[at : at + 1] and turns[at]["role"] == "user":
        return turns
    return [*turns[:at], {"role": "user", "content": "Begin."}, *turns[at:]]


def _without_empty_answers(turns: list[Turn]) -> list[Turn]:
    return [turn for turn in turns[:-1] if turn["content"] or not is_said(turn)] + turns[-1:]


def _later_instructions_aside(turns: list[Turn]) -> list[Turn]:
    """They stay where they are, so the prompt before them is the same as without them."""
    fitted = turns[: _instructions(turns)]
    for turn in turns[len(fitted) :]:
        if turn["role"] == "system":
            tucked(fitted, aside("system", turn["content"]))
        else:
            fitted.append(turn)
    return fitted


def _one_call_each(turns: list[Turn]) -> list[Turn]:
    """A message with several calls becomes one for each, followed by its result."""
    fitted: list[Turn] = []
    later: list[dict[str, Any]] = []
    for turn in [*turns, {"role": "end"}]:
        answered = [i for i, call in enumerate(later) if call["id"] == turn.get("tool_call_id")]
        due = len(later) if turn["role"] != "tool" else answered[0] + 1 if answered else 0
        fitted += [{"role": "assistant", "content": "", "tool_calls": [c]} for c in later[:due]]
        later = later[due:]
        if calls := turn.get("tool_calls"):
            turn, later = turn | {"tool_calls": calls[:1]}, calls[1:]
        fitted.append(turn)
    return fitted[:-1]


def _every_call_answered(turns: list[Turn]) -> list[Turn]:
    fitted: list[Turn] = []
    waiting: list[dict[str, Any]] = []
    for turn in [*turns, {"role": "end"}]:
        while waiting and (call := waiting.pop(0))["id"] != turn.get("tool_call_id"):
            result = {"role": "tool", "content": "No result.", "tool_call_id": call["id"]}
            fitted.append(result | {"name": call["function"]["name"]})
        fitted.append(turn)
        waiting += turn.get("tool_calls", ())
    return fitted[:-1]


def _user_in_result(turns: list[Turn]) -> list[Turn]:
    fitted: list[Turn] = []
    for turn in turns:
        if turn["role"] == "user" and fitted and fitted[-1]["role"] == "tool":
            tucked(fitted, aside("user", turn["content"]))
        else:
            fitted.append(turn)
    return fitted


def _words_apart(turns: list[Turn]) -> list[Turn]:
    fitted: list[Turn] = []
    for turn in turns:
        if turn["content"] and "tool_calls" in turn:
            fitted.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
        fitted.append(turn)
    return fitted


def _words_in_result(turns: list[Turn]) -> list[Turn]:
    fitted, words = [], None
    for turn in _every_call_answered(turns):
        if words:
            turn, words = turn | {"content": joined(words, turn)["content"]}, None
        elif turn["content"] and "tool_calls" in turn:
            turn, words = turn | {"content": ""}, aside("assistant", turn["content"])
        fitted.append(turn)
    return fitted


def _texts_as_parts(turns: list[Turn]) -> list[Turn]:
    return [turn | {"content": turn["content"] and _parts(turn)} for turn in turns]


def _reasoning_in_content(turns: list[Turn]) -> list[Turn]:
    def moved(turn: Turn) -> Turn:
        rest = dict(turn)
        if reasoning := rest.pop("reasoning_content", None):
            rest["content"] = [{"type": "thinking", "thinking": reasoning}, *_parts(turn)]
        return rest

    return [*map(moved, turns[:-1]), turns[-1]]


def _parts(turn: Turn) -> list[dict[str, str]]:
    return [{"type": "text", "text": turn["content"]}]


def _instructions(turns: list[Turn]) -> int:
    """How many system messages the conversation begins with."""
    return next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


# The samples, in the letters of `_sample`, and the rewrites that may help.
_CASES: list[tuple[str, *tuple[Rewrite, ...]]] = [
    ("uau", _texts_as_parts),
    ("suau suct", _instructions_to_user),
    ("uu", partial(_merged, "user")),
    ("uaau", partial(_merged, "assistant")),
    ("au sau s", _opened_by_user),
    ("ssu", partial(_merged, "system")),
    ("uctu uctuau", _user_in_result),
    ("uptt", _one_call_each),
    ("ucuauct uptauct", _every_call_answered),
    ("uwt uwtau", _words_apart, _words_in_result),
    ("sus usau uasu ucts", _later_instructions_aside),
    ("ueu", _without_empty_answers),
]

"""Parting an answer into reasoning, content and tool calls, while it is written."""

import json
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import regex

from ..._text.stops import Hidden, Mark, Stops
from .calls import ParsedCall, Tools
from .style import Style


class Reading(NamedTuple):
    """What the readers of one request's answers need to know."""

    style: Style
    tools: Tools
    begun: str | None = None  # the field that the prompt has opened
    continues: bool = False  # that field has text already
    most_calls: int | None = None
    stops: Sequence[str] = ()  # they end the content, and are text in reasoning and in a call
    enforced: bool = False  # a grammar follows the answer, and takes every marker at its word


class Reader:
    """`emit(field, value)` gets the text of "reasoning_content" and "content" as it comes, and
    each of "tool_calls" once it is whole. What looks like a call and is none stays text.

    A subclass has a method for each state, which reads on and returns whether it has moved to
    another. A marker that has a token counts only as that token: spelled out, it is text.
    """

    def __init__(self, reading: Reading, emit: Callable[[str, Any], None]) -> None:
        self._reading, self._emit = reading, emit
        self._stops = Stops(reading.stops, partial(emit, "content"))
        self._text = "x" * reading.continues  # the letter stands for the text so far
        self._said = self._searched = len(self._text)  # places in `_text`
        self._tokens: set[int] = set()  # the places at which a marker came as its token
        self._ended = self._is_whole = self._is_calling = False
        self._state: Callable[[], bool] = self._in_text if reading.continues else self._at_start
        self.reasoning = reading.begun == "reasoning_content"
        self.calls = 0

    @property
    def stop(self) -> str | None:
        """The stop string that ended the content."""
        return self._stops.found

    @property
    def finished(self) -> bool:
        """Whether the answer has met a stop string, or has all the calls that it may have."""
        return bool(self.stop) or self.calls == self._reading.most_calls

    def add(self, piece: str) -> None:
        if isinstance(piece, Mark) and piece not in self._reading.style.marks:
            if not (self.reasoning or self._is_calling):  # a special token in a stop string
                self._say(len(self._text))
                self._stops.add(Hidden(piece))
            return
        if isinstance(piece, Mark):
            self._tokens.add(len(self._text))
        self._text += piece
        self._read_on()

    def end(self, is_whole: bool) -> None:
        """`is_whole` says that the model ended the answer, and no limit did."""
        self._ended, self._is_whole = True, is_whole
        self._read_on()
        self._stops.flush()

    def _at_start(self) -> bool:
        raise NotImplementedError

    def _in_text(self) -> bool:
        raise NotImplementedError

    def _read_on(self) -> None:
        while not self.finished and self._state():
            pass

    def _search(self, pattern: regex.Pattern[str]) -> regex.Match[str] | None:
        """The next match. Without one, none can begin before `_searched`, whatever follows."""
        while found := pattern.search(self._text, self._searched, partial=not self._ended):
            self._searched = found.start()
            if found.partial:
                return None
            if self._is_genuine(found):
                return found
            self._searched += 1
        self._searched = len(self._text)
        return None

    def _is_genuine(self, found: regex.Match[str]) -> bool:
        has_token = found["marker"] in self._reading.style.marks
        return not has_token or found.start("marker") in self._tokens

    def _drop(self, length: int) -> None:
        """Forgets the text's start."""
        self._text = self._text[length:]
        self._tokens = {place - length for place in self._tokens if place >= length}
        self._said = self._searched = 0

    def _say(self, end: int) -> None:
        if text := self._text[self._said : end]:
            self._said = end
            if self.reasoning:
                self._emit("reasoning_content", text)
            else:
                self._stops.add(text)

    def _parse(self, body: str) -> list[ParsedCall]:
        """Empty for a body that is no call."""
        convention = self._reading.style.calls
        assert convention
        try:
            calls = convention.read(body, self._reading.tools)
            json.dumps(calls, allow_nan=False)  # 1e999 reads as infinity
        except (ValueError, RecursionError):
            return []
        return calls

    def _send(self, calls: Sequence[ParsedCall]) -> None:
        self._stops.flush()
        for name, given in calls:
            if self.finished:
                return
            function = {"name": name, "arguments": json.dumps(given, ensure_ascii=False)}
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            self._emit("tool_calls", {"index": self.calls, **call})
            self.calls += 1


def any_marker(*markers: str) -> str:
    """A pattern with the group that `Reader._search` checks."""
    return f"(?P<marker>{'|'.join(map(regex.escape, filter(None, markers))) or '(?!)'})"

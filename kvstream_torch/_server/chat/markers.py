"""Reading the answers of most families: reasoning first, then text with calls between markers."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import regex

from .calls import Convention, ParsedCall
from .reader import Reader, Reading, any_marker
from .style import Thinking

_UNQUOTED = r"""(?<!(?:\A|[\s(])[`'"])"""
_MOST_ENDS = 64  # tried as they come for one call, since a model that loops can write thousands


class MarkerReader(Reader):
    """A call in reasoning is a draft, unless the answer ends with it and the reasoning never does.
    The text of a call may hold any marker, so it ends at the first one where it reads."""

    def __init__(self, reading: Reading, emit: Callable[[str, Any], None]) -> None:
        super().__init__(reading, emit)
        self._thinking = thinking = reading.style.thinking or Thinking("", "")
        self._calls = calls = reading.style.calls or Convention("none", "", bare="")
        unquoted = "" if reading.enforced else _UNQUOTED
        starts = [rf"{unquoted}{any_marker(calls.opens)}(?P<body>)\s*(?:{calls.begins})"]
        if calls.bare and not (reading.enforced and calls.opens):
            starts.append(f"(?P<body>)(?:{calls.bare})")
        closing = unquoted + any_marker(thinking.closes)
        opening = any_marker(thinking.opens) + thinking.label
        self._first = regex.compile(rf"\s*(?:{opening}|{any_marker(thinking.closes)})")
        self._in_content = regex.compile("|".join(starts))
        self._in_reasoning = regex.compile(
            "|".join([closing] + starts[:1] * (not reading.enforced))
        )
        self._call_ends = regex.compile(
            "|".join([any_marker(calls.closes, calls.opens, thinking.closes), *starts[1:]])
        )
        self._trims = self.reasoning and not reading.continues  # the space after a marker
        self._call_start = self._body_start = self._drafts_end = 0
        self._ends: list[regex.Match[str]] = []  # where the open call did not read
        self._drafts: list[ParsedCall] = []
        self._last: list[ParsedCall] = []

    def _at_start(self) -> bool:
        found = self._first.match(self._text, partial=not self._ended)
        if found and found.partial:
            return False
        self._state = self._in_text
        if found and self._is_genuine(found):
            self.reasoning = found["marker"] == self._thinking.opens
            self._go_on_from(found.end())
        return True

    def _in_text(self) -> bool:
        if self._trims:
            self._drop(len(self._text) - len(self._text.lstrip()))
            self._trims = not self._text
        found = self._search(self._in_reasoning if self.reasoning else self._in_content)
        closes = bool(found and self.reasoning and found["marker"] == self._thinking.closes)
        if self._drafts and (closes or self._text[self._drafts_end : self._searched].strip()):
            self._drafts = []
        if self._drafts and not found and self._is_whole:
            self._send(self._drafts)
        elif self._ended and not found:
            self._say(len(self._text))
        elif not self._drafts:
            unsaid = self._text[self._said : self._searched]
            may_mark = self.reasoning or self._reading.style.calls
            self._say(self._said + len(unsaid.rstrip() if may_mark else unsaid))
        if found and closes:
            self.reasoning = False
            self._go_on_from(found.end())
        elif found:
            self._call_start, self._body_start = found.start(), found.start("body")
            self._searched = max(self._body_start, self._call_start + 1)
            self._ends, self._is_calling, self._state = [], True, self._in_call
        return bool(found)

    def _in_call(self) -> bool:
        while found := self._search(self._call_ends):
            self._searched = found.end()
            if found["marker"] == self._thinking.closes:
                if self.reasoning:
                    return self._give_up()
                continue
            after = found.end() if found["marker"] == self._calls.closes else found.start()
            is_tried = len(self._ends) < _MOST_ENDS
            if is_tried and self._take(self._text[self._body_start : found.start()], after):
                return True
            self._ends.append(found)
        if not self._ended:
            return False
        if self._is_whole and any(self._take(*each) for each in self._loose_bodies()):
            return True
        if self._is_whole and len(self._ends) < _MOST_ENDS:
            return self._give_up()
        self._say(len(self._text))  # a call within it may be an example in an argument
        return False

    def _loose_bodies(self) -> Iterator[tuple[str, int]]:
        """What a call may be that no marker has ended, each with where the text goes on."""
        text, start, calls = self._text, self._body_start, self._calls
        for end in self._ends[_MOST_ENDS:][-1:]:
            yield text[start : end.start()], end.end()
        for end in self._ends[:_MOST_ENDS]:
            rest = text[end.end() :].lstrip()
            if end["marker"] == calls.closes and (not rest or rest.startswith(calls.opens)):
                yield from ((body, end.end()) for body in calls.mended(text[start : end.start()]))
        yield text[start:], len(text)
        lasts = regex.finditer(regex.escape(calls.last) or "(?!)", text, pos=start)
        yield from ((text[start : last.end()], last.end()) for last in islice(lasts, _MOST_ENDS))

    def _take(self, body: str, after: int) -> bool:
        """Returns whether `body` is a call. A tool that was not offered is the client's to refuse,
        unless there are signs that the model only gives an example."""
        if not (calls := self._parse(body)):
            return False
        before, is_bare = self._text[: self._call_start], self._body_start == self._call_start
        is_offered = all(call.name in self._reading.tools for call in calls)
        if not is_offered and (is_bare or before.endswith(" ")):
            return False
        if (is_bare or not is_offered) and before.count("`") % 2:
            return False
        self._is_calling, self._state = False, self._in_text
        if self.reasoning:
            self._drafts += calls
            self._drafts_end = self._searched = after
        else:
            is_echo = is_bare and calls == self._last
            self._send([] if is_echo else calls)
            self._last = calls
            self._go_on_from(after)
        return True

    def _give_up(self) -> bool:
        self._searched = self._call_start + 1
        self._is_calling, self._state = False, self._in_text
        return True

    def _go_on_from(self, place: int) -> None:
        self._drop(place)
        self._trims = True

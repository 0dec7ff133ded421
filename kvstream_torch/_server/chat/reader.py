"""Parting an answer into reasoning, content and tool calls, while it is written."""

import json
import secrets
from collections.abc import Callable
from typing import Any

from ..._text.answer import Mark
from .calls import Tools
from .style import Style

_ENDING = 32  # characters: more than any marker has


class Reader:
    """`emit(field, value)` gets the text of "reasoning_content" and "content" as it comes, and
    each of "tool_calls" once it is whole. What looks like a call and is none becomes content.

    `begun` is the field that the prompt has opened, and `continues` says that it has text.
    """

    def __init__(
        self,
        tokenizer: Any,
        style: Style,
        tools: Tools,
        emit: Callable[[str, Any], None],
        begun: str | None = None,
        continues: bool = False,
        most_calls: int | None = None,
    ) -> None:
        self._convention, self._tools, self._emit = style.calls, tools, emit
        self._most_calls, self._stand_ins = most_calls, style.stand_ins
        self._spelled = {ord(character): marker for marker, character in self._stand_ins.items()}
        self._replaced = dict.fromkeys(self._spelled, "\ufffd")
        self._parser = tokenizer.get_response_parser(style.response_template(), prefix="")
        if begun:  # a letter stands for the text so far, or the next space would be trimmed
            self._parser.feed(style.disguised(style.opening(begun)) + "x" * continues)
        self._ending, self.calls = "", 0
        self.reasoning = begun == "reasoning_content"

    @property
    def finished(self) -> bool:
        """Whether the answer has all the calls that it may have."""
        return self.calls == self._most_calls

    def add(self, piece: str) -> None:
        text = (
            self._stand_ins[piece] if isinstance(piece, Mark) else piece.translate(self._replaced)
        )
        self._ending = (self._ending + text.translate(self._spelled)).rstrip()[-_ENDING:]
        for event in self._parser.feed(text):
            self._take(event, closed=True)

    def end(self) -> None:
        closed = bool(self._convention and self._ending.endswith(self._convention.closes))
        for event in self._parser.finalize()[1]:
            self._take(event, closed)

    def _take(self, event: dict[str, Any], closed: bool) -> None:
        kind, field = event["type"], event["field"]
        self.reasoning = field == "reasoning_content" and kind != "region_close"
        if self.finished:
            return
        if field != "call" and kind == "region_chunk":
            self._emit(field, event["text"].translate(self._spelled))
        elif field == "call" and kind == "region_close":
            self._read_calls(event["value"].translate(self._spelled), closed)

    def _read_calls(self, body: str, closed: bool) -> None:
        convention = self._convention
        assert convention
        try:
            calls = [
                {"name": name, "arguments": json.dumps(given, ensure_ascii=False, allow_nan=False)}
                for name, given in convention.read(body, self._tools)
            ]
        except (ValueError, RecursionError):
            self._emit("content", convention.opens + body + convention.closes * closed)
            return
        for function in calls[: self._most_calls]:
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            self._emit("tool_calls", {"index": self.calls, **call})
            self.calls += 1

"""What the protocols other than OpenAI's chat share, on their way to the inner request."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from pydantic_core import to_json

from ..body import Json
from ..errors import ApiError
from ..protocol import ChatRequest, CommonFields

IMAGE: Json = {"type": "image_url"}  # the model gets only a note, so the data is left behind
FILE: Json = {"type": "file"}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def unreadable(kind: Any, place: str) -> ApiError:
    message = f"{place}: this server cannot read the type {kind!r:.80}; leave it out"
    return ApiError(400, message, place, "unsupported_parameter")


class Translation:
    """Gathers the inner request's messages and tools. `log` is told what is left out."""

    def __init__(self, log: Callable[[str], object]) -> None:
        self._log = log
        self._messages: list[Json] = []
        self._tools: list[Json] = []

    def say(self, role: str, parts: Iterable[Json]) -> None:
        if role == "assistant":
            self._answer()["content"] += parts
        else:
            self._messages.append({"role": role, "content": list(parts)})

    def think(self, text: str) -> None:
        if text:
            self._answer().setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._answer().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, parts: Iterable[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": list(parts)})

    def offer(
        self, name: str, description: str | None, parameters: Json | None, strict: bool | None
    ) -> None:
        function = {"name": name, "description": description, "parameters": parameters}
        self._tools.append({"type": "function", "function": function | {"strict": strict}})

    def leave_out(self, what: str, name: Any) -> None:
        self._log(f"note: {what} {name!r:.80} is left out of the prompt")

    def request(self, outer: CommonFields, idle: Collection[str], **fields: Any) -> ChatRequest:
        """`idle` are the outer fields that are known to change no answer. Agents add fields with
        every release, so an unknown one is logged, and not refused."""
        for name, value in (outer.model_extra or {}).items():
            if value is not None and name not in idle:
                self._log(f"note: the field {name!r:.80} is unknown, and has no effect")
        for message in self._messages:
            if thoughts := message.get("reasoning_content"):
                message["reasoning_content"] = "\n".join(thoughts)
        settings = {name: getattr(outer, name) for name in CommonFields.model_fields}
        given = {"messages": self._messages, "tools": self._tools or None}
        return ChatRequest.parse(to_json(settings | given | fields))

    def _answer(self) -> Json:
        """Reasoning, text and calls that follow one another are one message of the model's."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]

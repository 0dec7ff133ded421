"""A reply in the form of OpenAI's Responses, whose blocks are called output items."""

import itertools
import json
import secrets
import time
from typing import NamedTuple

from ..body import Json
from ..errors import ApiError
from ..worker import Booking
from .reply import BlockReply, Events
from .responses import ResponsesRequest

_ECHOED = {"instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text"}
_ECHOED |= {"top_p", "user", "safety_identifier"}


class _PartKind(NamedTuple):
    """A place where an item holds its text, and the names of its events."""

    field: str
    type: str
    part_events: str
    text_events: str
    more: Json


_OUTPUT = _PartKind(
    "content", "output_text", "content_part", "output_text", {"annotations": [], "logprobs": []}
)
_THOUGHT = _PartKind("content", "reasoning_text", "content_part", "reasoning_text", {})
_SUMMARY = _PartKind(
    "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text", {}
)


class ResponsesReply(BlockReply):
    def __init__(self, booking: Booking, model: str, request: ResponsesRequest) -> None:
        super().__init__(booking, model, request)
        self._numbers = itertools.count()
        self._tools = dict(request.offered)
        self._kinds: list[_PartKind] = []  # of the open item
        self._head = request.model_dump(include=_ECHOED, by_alias=True, exclude_none=True) | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _event(self, data: Json) -> str:
        return super()._event(data | {"sequence_number": next(self._numbers)})

    def _opening(self) -> Events:
        yield {"type": "response.created", "response": self._response("in_progress")}
        yield from self._keep_alive()

    def _keep_alive(self) -> Events:
        """Codex ignores comments."""
        yield {"type": "response.in_progress", "response": self._response("in_progress")}

    def _failure(self, error: ApiError) -> Events:
        cause = {"code": "server_error", "message": str(error)}
        yield {"type": "response.failed", "response": self._response("failed") | {"error": cause}}

    def _closing(self) -> Events:
        response = self._finished()
        yield {"type": f"response.{response['status']}", "response": response}

    def _open_block(self, reasoning: bool) -> Events:
        if reasoning:  # some clients show, or send back, only a summary
            asked = self.request.reasoning
            self._kinds = [_THOUGHT, _SUMMARY] if asked and asked.summary else [_THOUGHT]
            yield self._add("rs", {"type": "reasoning", "summary": [], "content": []})
        else:
            self._kinds = [_OUTPUT]
            yield self._add("msg", {"type": "message", "role": "assistant", "content": []})
        for kind in self._kinds:
            yield self._of_part(kind, f"{kind.part_events}.added") | {"part": self._fill(kind, "")}

    def _extend_block(self, text: str) -> Events:
        for kind in self._kinds:
            yield self._of_part(kind, f"{kind.text_events}.delta") | {"delta": text, "logprobs": []}

    def _close_block(self, text: str, last: bool) -> Events:
        for kind in self._kinds:
            yield self._of_part(kind, f"{kind.text_events}.done") | {"text": text, "logprobs": []}
            yield self._of_part(kind, f"{kind.part_events}.done") | {"part": self._fill(kind, text)}
        yield self._done("incomplete" if last and self._was_cut else "completed")

    def _call(self, call_id: str, name: str, arguments: str) -> Events:
        tool, call = self._tools.get(name), {"call_id": call_id, "name": name}
        if tool and tool.namespace:
            call |= {"name": tool.name, "namespace": tool.namespace}
        if tool and tool.type == "custom":
            given = json.loads(arguments).get("input")
            text = given if isinstance(given, str) else arguments
            prefix, kind, field = "ctc", "custom_tool_call", "input"
        else:
            text, prefix, kind, field = arguments, "fc", "function_call", "arguments"
        yield self._add(prefix, {"type": kind, **call, field: ""})
        self.blocks[-1][field] = text
        yield self._of_item(f"{kind}_{field}.delta") | {"delta": text}
        yield self._of_item(f"{kind}_{field}.done") | {field: text, "name": call["name"]}
        yield self._done("completed")

    def _finished(self) -> Json:
        usage = self.booking.usage()
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.reused, "cache_write_tokens": 0},
            "output_tokens": usage.new,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.new,
        }
        if not self._was_cut:
            return self._response("completed") | {"usage": counts}
        details = {"reason": "max_output_tokens"}
        return self._response("incomplete") | {"usage": counts, "incomplete_details": details}

    @property
    def _was_cut(self) -> bool:
        return self.booking.choices[0].finish_reason == "length"

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": self.blocks}

    def _add(self, prefix: str, item: Json) -> Json:
        self.blocks.append({"id": _new_id(prefix), **item, "status": "in_progress"})
        return self._of_item("output_item.added") | {"item": self.blocks[-1]}

    def _fill(self, kind: _PartKind, text: str) -> Json:
        part = {"type": kind.type, "text": text, **kind.more}
        self.blocks[-1][kind.field] = [part]
        return part

    def _done(self, status: str) -> Json:
        self.blocks[-1]["status"] = status
        return self._of_item("output_item.done") | {"item": self.blocks[-1]}

    def _of_item(self, event: str) -> Json:
        place = {"output_index": len(self.blocks) - 1, "item_id": self.blocks[-1]["id"]}
        return {"type": f"response.{event}", **place}

    def _of_part(self, kind: _PartKind, event: str) -> Json:
        return self._of_item(event) | {f"{kind.field}_index": 0}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"

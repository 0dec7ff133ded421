"""A reply in Anthropic's form."""

import json
import secrets

from ..body import Json
from ..errors import ApiError
from ..worker import Booking
from .messages import MessagesRequest
from .reply import BlockReply, Events

_SIGNATURE = "a3ZzdHJlYW0="  # clients keep only thinking that has one; nothing checks it
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def anthropic_error(error: ApiError) -> Json:
    other = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, other)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessagesReply(BlockReply):
    def __init__(self, booking: Booking, model: str, request: MessagesRequest) -> None:
        super().__init__(booking, model, request)
        self._id = f"msg_{secrets.token_hex(12)}"

    def _opening(self) -> Events:
        """What was reused is not known yet, so the last event gives all the counts again."""
        usage = _usage(self.booking.usage().prompt, reused=0, new=0)
        message = self._message({"stop_reason": None, "stop_sequence": None}, usage)
        yield {"type": "message_start", "message": message}

    def _keep_alive(self) -> Events:
        yield {"type": "ping"}

    def _failure(self, error: ApiError) -> Events:
        yield anthropic_error(error)

    def _closing(self) -> Events:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._finished()["usage"]}
        yield {"type": "message_stop"}

    def _open_block(self, reasoning: bool) -> Events:
        thinking = {"type": "thinking", "thinking": "", "signature": ""}
        yield self._start(thinking if reasoning else {"type": "text", "text": ""})

    def _extend_block(self, text: str) -> Events:
        kind = self.blocks[-1]["type"]
        yield self._delta(f"{kind}_delta", {kind: text})

    def _close_block(self, text: str, last: bool) -> Events:
        block = self.blocks[-1]
        block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            yield self._delta("signature_delta", {"signature": _SIGNATURE})
        yield self._of_block("stop")

    def _call(self, call_id: str, name: str, arguments: str) -> Events:
        use_id = f"toolu_{call_id.removeprefix('call_')}"
        yield self._start({"type": "tool_use", "id": use_id, "name": name, "input": {}})
        self.blocks[-1]["input"] = json.loads(arguments)
        yield self._delta("input_json_delta", {"partial_json": arguments})
        yield self._of_block("stop")

    def _finished(self) -> Json:
        usage = self.booking.usage()
        return self._message(self._stop(), _usage(usage.prompt, usage.reused, usage.new))

    def _start(self, block: Json) -> Json:
        self.blocks.append(dict(block))
        return self._of_block("start") | {"content_block": block}

    def _delta(self, kind: str, fields: Json) -> Json:
        return self._of_block("delta") | {"delta": {"type": kind, **fields}}

    def _of_block(self, step: str) -> Json:
        return {"type": f"content_block_{step}", "index": len(self.blocks) - 1}

    def _message(self, stop: Json, usage: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": self.blocks, **stop, "usage": usage}

    def _stop(self) -> Json:
        (choice,) = self.booking.choices
        sequence = None
        if choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif choice.finish_reason == "length":
            as_asked = self.booking.usage().new == self.request.max_tokens
            reason = "max_tokens" if as_asked else "model_context_window_exceeded"
        elif choice.stop in (self.request.stop_sequences or ()):
            reason, sequence = "stop_sequence", choice.stop
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(prompt: int, reused: int, new: int) -> Json:
    """Clients add the three kinds of input to learn how full the context is."""
    return {
        "input_tokens": prompt - reused,
        "cache_read_input_tokens": reused,
        "cache_creation_input_tokens": 0,
        "output_tokens": new,
    }

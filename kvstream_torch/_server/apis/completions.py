"""A reply in OpenAI's form for a chat or a completion."""

import asyncio
import json
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .. import logprobs
from ..choice import Delta
from ..errors import ApiError
from ..protocol import ChatRequest, Request
from ..worker import Booking
from .reply import Events, Reply


class CompletionsReply(Reply):
    def __init__(self, booking: Booking, model: str, request: Request) -> None:
        super().__init__(booking, model, request)
        self.chat = isinstance(request, ChatRequest)
        self.with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self.head: dict[str, Any] = {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if self.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> str:
        pieces = defaultdict(list)
        while piece := await self.booking.next_piece():
            pieces[piece.choice].append(piece)

        def write() -> str:  # a long prompt's logprobs take seconds
            choices = [self._whole_choice(pieces[index]) for index in sorted(pieces)]
            return json.dumps(self.head | {"choices": choices, "usage": self._usage()})

        return await asyncio.to_thread(write)

    def _opening(self) -> Events:
        for index in range(self.request.n or 1) if self.chat else ():
            opening = {"delta": {"role": "assistant", "content": "", "refusal": None}}
            yield self._chunk([self._choice(Delta(index, "content"), opening)])

    def _take(self, piece: Delta) -> Events:
        yield self._chunk([self._choice(piece, self._delta(piece))])

    def _keep_alive(self) -> Events:
        yield ": working\n\n"

    def _failure(self, error: ApiError) -> Events:
        yield error.body

    def _closing(self) -> Events:
        if self.with_usage:
            yield self._chunk([]) | {"usage": self._usage()}
        yield "data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = {"object": "chat.completion.chunk"} if self.chat else {}
        return (
            self.head | kind | ({"usage": None} if self.with_usage else {}) | {"choices": choices}
        )

    def _usage(self) -> dict[str, Any]:
        usage = self.booking.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.new,
            "total_tokens": usage.prompt + usage.new,
            "prompt_tokens_details": {"cached_tokens": usage.reused},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def _delta(self, piece: Delta) -> dict[str, Any]:
        if not self.chat:
            return {"text": piece.value or ""}
        value = [piece.value] if piece.field == "tool_calls" else piece.value
        return {"delta": {piece.field: value} if piece.field else {}}

    def _whole_choice(self, pieces: Sequence[Delta]) -> dict[str, Any]:
        def values(field: str) -> list[Any]:
            return [piece.value for piece in pieces if piece.field == field]

        last = pieces[-1]._replace(scores=[each for piece in pieces for each in piece.scores])
        text = "".join(values("content"))
        if not self.chat:
            return self._choice(last, {"text": text})
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(values("reasoning_content")):
            message["reasoning_content"] = reasoning
        if calls := values("tool_calls"):
            message["tool_calls"] = [{k: c[k] for k in c if k != "index"} for c in calls]
            message["content"] = text or None
        return self._choice(last, {"message": message})

    def _choice(self, piece: Delta, content: dict[str, Any]) -> dict[str, Any]:
        vocabulary = self.booking.order.vocabulary
        form = logprobs.for_chat if self.chat else logprobs.for_text
        return {
            "index": piece.choice,
            **content,
            "logprobs": form(piece.scores, vocabulary) if vocabulary else None,
            "finish_reason": None
            if piece.field
            else self.booking.choices[piece.choice].finish_reason,
        }

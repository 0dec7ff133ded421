"""A job's pieces in OpenAI's forms: one JSON object, or server-sent events."""

import asyncio
import json
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from . import logprobs
from .choice import Delta
from .errors import ApiError
from .worker import Job

_KEEP_ALIVE_SECONDS = 10  # a long prompt outlasts the read timeout of most clients


class Reply:
    def __init__(self, job: Job, model: str) -> None:
        self.job, self.chat = job, job.order.reader is not None
        self.head: dict[str, Any] = {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if self.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> str:
        pieces = defaultdict(list)
        while piece := await self.job.next_piece():
            pieces[piece.choice].append(piece)

        def write() -> str:  # a long prompt's logprobs take seconds
            choices = [self._whole_choice(pieces[index]) for index in sorted(pieces)]
            return json.dumps(self.head | {"choices": choices, "usage": self.job.usage()})

        return await asyncio.to_thread(write)

    async def events(self) -> AsyncIterator[str]:
        job, request = self.job, self.job.order.request
        with_usage = bool(request.stream_options and request.stream_options.include_usage)
        head = self.head | ({"usage": None} if with_usage else {})
        if self.chat:
            head["object"] = "chat.completion.chunk"
            for index in range(request.n or 1):
                opening = {"delta": {"role": "assistant", "content": "", "refusal": None}}
                yield _event(head | {"choices": [self._choice(Delta(index, "content"), opening)]})
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    piece = await job.next_piece()
            except TimeoutError:
                yield ": working\n\n"
                continue
            except ApiError as error:
                yield _event(error.body)
                return
            if piece is None:
                break
            yield _event(head | {"choices": [self._choice(piece, self._delta(piece))]})
        if with_usage:
            yield _event(head | {"choices": [], "usage": job.usage()})
        yield "data: [DONE]\n\n"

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
        vocabulary = self.job.order.vocabulary
        form = logprobs.for_chat if self.chat else logprobs.for_text
        return {
            "index": piece.choice,
            **content,
            "logprobs": form(piece.scores, vocabulary) if vocabulary else None,
            "finish_reason": None if piece.field else self.job.choices[piece.choice].finish_reason,
        }


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"  # ASCII, so no client splits it at U+2028

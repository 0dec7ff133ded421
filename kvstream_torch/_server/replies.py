"""A job's result in OpenAI's forms: one JSON object, or server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from .worker import Job

_KEEP_ALIVE_SECONDS = 10  # a long prompt outlasts the read timeout of most clients


class Reply:
    def __init__(self, job: Job, model: str, chat: bool) -> None:
        self.job, self.chat = job, chat
        self.head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> dict[str, Any]:
        job = self.job
        while await job.pieces.get() is not None:
            pass
        if not job.finish_reason:
            raise job.error
        text = job.answer.text
        content = (
            {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
        )
        return self.head | {
            "choices": [_choice(content, job.finish_reason)],
            "usage": self._usage(),
        }

    async def events(self) -> AsyncIterator[str]:
        job, options = self.job, self.job.request.stream_options
        with_usage = bool(options and options.include_usage)
        head: dict[str, Any] = self.head | (
            {"object": "chat.completion.chunk"} if self.chat else {}
        )
        head |= {"usage": None} if with_usage else {}

        def chunk(delta: dict[str, str], finish_reason: str | None = None) -> str:
            content = {"delta": delta} if self.chat else {"text": delta.get("content", "")}
            return _event(head | {"choices": [_choice(content, finish_reason)]})

        if self.chat:
            yield chunk({"role": "assistant", "content": ""})
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    piece = await job.pieces.get()
            except TimeoutError:
                yield ": working\n\n"
                continue
            if piece is None:
                break
            yield chunk({"content": piece})
        if not job.finish_reason:
            yield _event(job.error.body)
            return
        yield chunk({}, job.finish_reason)
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, Any]:
        prompt, new = len(self.job.prompt), len(self.job.answer.token_ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": self.job.reused},
        }


def _choice(content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"  # ASCII, so no client splits it at U+2028

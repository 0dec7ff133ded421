"""What the replies of all protocols share: waiting for a booking's pieces, and keeping a client."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ..body import Json
from ..choice import Delta
from ..errors import ApiError
from ..worker import Booking

_KEEP_ALIVE_SECONDS = 10  # a long prompt outlasts the read timeout of most clients

Events = Iterator[Json | str]  # a string goes out as it is


class Reply(ABC):
    """`model` is the name that was asked for, and `request` is in the protocol's own form."""

    def __init__(self, booking: Booking, model: str, request: Any) -> None:
        self.booking, self.model, self.request = booking, model, request

    @abstractmethod
    async def whole(self) -> str: ...

    async def stream(self) -> AsyncIterator[str]:
        """Server-sent events."""
        yield self._text(self._opening())
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    piece = await self.booking.next_piece()
            except TimeoutError:
                yield self._text(self._keep_alive())
                continue
            except ApiError as error:
                yield self._text(self._failure(error))
                return
            if piece is None:
                break
            yield self._text(self._take(piece))
        yield self._text(self._closing())

    def _text(self, events: Events) -> str:
        return "".join(each if isinstance(each, str) else self._event(each) for each in events)

    def _event(self, data: Json) -> str:
        name = f"event: {data['type']}\n" if "type" in data else ""
        return f"{name}data: {json.dumps(data)}\n\n"  # ASCII, so no client splits it at U+2028

    @abstractmethod
    def _opening(self) -> Events: ...

    @abstractmethod
    def _take(self, piece: Delta) -> Events: ...

    @abstractmethod
    def _keep_alive(self) -> Events: ...

    @abstractmethod
    def _failure(self, error: ApiError) -> Events: ...

    @abstractmethod
    def _closing(self) -> Events: ...


class BlockReply(Reply):
    """One answer, as a list of blocks: each call, and each run of reasoning or of content.
    A whole reply is what the stream's events build, so the two cannot differ."""

    def __init__(self, booking: Booking, model: str, request: Any) -> None:
        super().__init__(booking, model, request)
        self.blocks: list[Json] = []
        self._field: str | None = None  # of the last block, while it is open
        self._texts: list[str] = []

    async def whole(self) -> str:
        while piece := await self.booking.next_piece():
            list(self._take(piece))
        return json.dumps(self._finished())

    def _take(self, piece: Delta) -> Events:
        if piece.value == "":
            return
        if self._field and piece.field != self._field:
            yield from self._close_block("".join(self._texts), last=piece.field is None)
            self._field, self._texts = None, []
        if piece.field == "tool_calls":
            yield from self._call(piece.value["id"], **piece.value["function"])
        elif piece.field:
            if not self._field:
                self._field = piece.field
                yield from self._open_block(reasoning=piece.field == "reasoning_content")
            self._texts.append(piece.value)
            yield from self._extend_block(piece.value)

    @abstractmethod
    def _open_block(self, reasoning: bool) -> Events: ...

    @abstractmethod
    def _extend_block(self, text: str) -> Events: ...

    @abstractmethod
    def _close_block(self, text: str, last: bool) -> Events: ...

    @abstractmethod
    def _call(self, call_id: str, name: str, arguments: str) -> Events: ...

    @abstractmethod
    def _finished(self) -> Json:
        """The whole reply, once the booking has ended."""

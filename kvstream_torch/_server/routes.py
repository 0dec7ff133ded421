"""The routes, from a request's bytes to a booking and its reply."""

import asyncio
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import cast

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._base.tenants import tenant_of
from . import protocol
from .apis.completions import CompletionsReply
from .apis.messages import MessagesRequest
from .apis.messages_reply import MessagesReply, anthropic_error
from .apis.reply import Reply
from .apis.responses import ResponsesRequest, in_responses_terms
from .apis.responses_reply import ResponsesReply
from .body import Json, read_body
from .errors import ApiError, failed
from .guard import Access
from .metrics import Metrics
from .orders import Orders
from .worker import Booking, Worker

_ROUTES = (
    "POST /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages, "
    "and GET /v1/models, /health and /metrics"
)
_REMEMBERED_NOTES = 256

_Outer = protocol.Request | MessagesRequest | ResponsesRequest


def make_app(worker: Worker, orders: Orders, names: Sequence[str], access: Access) -> FastAPI:
    """`names` are those that the model answers to."""

    async def guard(connection: Request) -> None:
        connection.state.key = access.check(connection.headers, connection.scope["path"])

    routes = _Routes(worker, orders, names)
    # No schema, and so no documentation pages, which would load scripts from the web.
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.text)
    app.post("/v1/responses")(routes.responses)
    app.post("/v1/responses/input_tokens")(routes.count_response)
    app.post("/v1/messages")(routes.messages)
    app.post("/v1/messages/count_tokens")(routes.count_messages)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-should-retry"],
        )
    return app


async def _error_response(connection: Request, error: Exception) -> Response:
    path = connection.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{error.detail}; this server has {_ROUTES}"
        if path.startswith("/v1/v1/"):
            message += ". This client adds /v1 itself, so leave that out of its base URL"
        error = ApiError(error.status_code, message)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "the connection closed before the body's end")
    error = failed(error)  # Starlette raises an unexpected one again, for the log
    if path.startswith("/v1/responses"):
        error = in_responses_terms(error)
    is_anthropic = "/v1/messages" in path or "anthropic-version" in connection.headers
    body = anthropic_error(error) if is_anthropic else error.body
    return JSONResponse(body, error.status, error.headers)


class _Routes:
    def __init__(self, worker: Worker, orders: Orders, names: Sequence[str]) -> None:
        self.worker, self.orders, self.names = worker, orders, names
        self.started = int(time.time())
        self.log_once = lru_cache(_REMEMBERED_NOTES)(worker.log)
        self.watchers: set[asyncio.Task[None]] = set()  # the loop itself holds them only weakly

    async def health(self) -> dict[str, str]:
        if self.worker.closed:
            raise ApiError(503, "the server is ending")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(Metrics(self.worker.engine).text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        """This and each card have both OpenAI's fields and Anthropic's."""
        page = {"has_more": False, "first_id": self.names[0], "last_id": self.names[-1]}
        return {"object": "list", "data": [await self.model(name) for name in self.names], **page}

    async def model(self, name: str) -> Json:
        self._check_name(name)
        return {
            "id": name,
            "object": "model",
            "type": "model",
            "display_name": name,
            "owned_by": "kvstream",
            "lifecycle": "active",
            "created": self.started,
            "created_at": datetime.fromtimestamp(self.started, UTC).isoformat(),
            "max_model_len": self.orders.context,
            "max_input_tokens": self.orders.context,
        }

    async def chat(self, connection: Request) -> Response:
        return await self._answer(connection, protocol.ChatRequest, CompletionsReply)

    async def text(self, connection: Request) -> Response:
        return await self._answer(connection, protocol.TextRequest, CompletionsReply)

    async def responses(self, connection: Request) -> Response:
        return await self._answer(connection, ResponsesRequest, ResponsesReply)

    async def messages(self, connection: Request) -> Response:
        return await self._answer(connection, MessagesRequest, MessagesReply)

    async def count_response(self, connection: Request) -> Json:
        return {"object": "response.input_tokens"} | await self._count(connection, ResponsesRequest)

    async def count_messages(self, connection: Request) -> Json:
        return await self._count(connection, MessagesRequest)

    async def _answer(self, connection: Request, kind: type[_Outer], form: type[Reply]) -> Response:
        outer, request = await self._read(connection, kind)
        key = connection.state.key
        tenant = tenant_of(key, request.cache_salt, request.user, request.safety_identifier)
        booking = self.worker.admit()
        try:
            booking.start(await asyncio.to_thread(self.orders.make, request, tenant))
        except BaseException:
            booking.close()
            raise
        watcher = asyncio.create_task(_close_when_gone(connection, booking))
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)
        reply = form(booking, request.model or self.names[0], outer)
        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(
                reply.stream(), headers=headers, media_type="text/event-stream"
            )
        return Response(await reply.whole(), media_type="application/json")

    async def _count(self, connection: Request, kind: type[_Outer]) -> Json:
        _, request = await self._read(connection, kind)
        assert isinstance(request, protocol.ChatRequest)
        return {"input_tokens": await asyncio.to_thread(self.orders.count, request)}

    async def _read(
        self, connection: Request, kind: type[_Outer]
    ) -> tuple[_Outer, protocol.Request]:
        """The request in its protocol's form, and the inner one that it comes to."""
        announced = int(connection.headers.get("content-length", 0))
        body = await read_body(connection.stream(), announced, self.orders.context)
        outer = cast(_Outer, await asyncio.to_thread(kind.parse, body))
        self._check_name(outer.model or self.names[0])
        if isinstance(outer, protocol.Request):
            return outer, outer
        return outer, await asyncio.to_thread(outer.inner, self.log_once)

    def _check_name(self, name: str) -> None:
        if name not in self.names:
            message = (
                f"this server has the model {self.names[0]!r}, not {name!r:.200}; ask for that "
                "one, or add the other name with --alias"
            )
            raise ApiError(404, message, "model", "model_not_found")


async def _close_when_gone(connection: Request, booking: Booking) -> None:
    """The server also reports a disconnection once the reply is complete."""
    try:
        while (await connection.receive())["type"] != "http.disconnect":
            pass
    finally:
        booking.close()

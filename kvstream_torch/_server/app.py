"""The routes, from a request's bytes to a job and its reply."""

import asyncio
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._base.tenants import tenant_of
from .errors import ApiError
from .guard import Access
from .metrics import Metrics
from .orders import Orders
from .protocol import ChatRequest, TextRequest
from .replies import Reply
from .worker import Job, Worker

_BODY_BYTES, _BODY_BYTES_A_TOKEN = 2**20, 16
_ROUTES = "POST /v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics"
_LEFT_TO_VLLM = ("/v1/responses", "/v1/messages")


class Server(uvicorn.Server):
    """`names` are those that the model answers to."""

    def __init__(
        self, worker: Worker, orders: Orders, names: Sequence[str], access: Access
    ) -> None:
        app = _make_app(_Routes(worker, orders, names), access)
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
        self.worker, self.orders = worker, orders

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Raises what ended the runner, so that a supervisor starts a new process.

        The model stays on the thread that loaded it, and HTTP gets a new one. Once two threads
        have each started OpenMP's workers, those sleep between kernels, and wake slowly.
        """
        failures: list[BaseException] = []

        def serve_http() -> None:
            try:
                uvicorn.Server.run(self, sockets)
            except BaseException as error:
                failures.append(error)
            self.worker.runner.close()

        http = threading.Thread(target=serve_http, name="http")  # a daemon, if this thread is one
        with self.capture_signals():
            http.start()
            try:
                self.worker.run()
            finally:
                self.should_exit = True
                http.join()
        if failures:
            raise failures[0]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self.worker.close)  # first, or open replies would hold it up
        await super().shutdown(sockets)


def _make_app(routes: "_Routes", access: Access) -> FastAPI:
    async def guard(request: Request) -> None:
        request.state.key = access.check(request.headers, request.scope["path"])

    # No schema, and so no documentation pages, which would load scripts from the web.
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.text)
    for kind in (ApiError, HTTPException, ClientDisconnect):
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


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}; this server has {_ROUTES}"
        if request.scope["path"].startswith(_LEFT_TO_VLLM):
            message += f". For {' and '.join(_LEFT_TO_VLLM)}, run kvstream serve --engine vllm"
        error = ApiError(error.status_code, message)
    elif not isinstance(error, ApiError):
        error = ApiError(400, "the connection closed before the body's end")
    return JSONResponse(error.body, error.status, error.headers)


class _Routes:
    def __init__(self, worker: Worker, orders: Orders, names: Sequence[str]) -> None:
        self.worker, self.orders, self.names = worker, orders, names
        self.started = int(time.time())
        self.watchers: set[asyncio.Task[None]] = set()  # the loop itself holds them only weakly

    async def health(self) -> dict[str, str]:
        if self.worker.closed:
            raise ApiError(503, "the server is ending")
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(Metrics(self.worker.runner).text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in self.names]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        card = {"id": name, "object": "model", "created": self.started, "owned_by": "kvstream"}
        return card | {"max_model_len": self.orders.context}

    async def chat(self, connection: Request) -> Response:
        return await self._answer(connection, ChatRequest)

    async def text(self, connection: Request) -> Response:
        return await self._answer(connection, TextRequest)

    async def _answer(self, connection: Request, kind: type[ChatRequest | TextRequest]) -> Response:
        request = await asyncio.to_thread(kind.parse, await self._body(connection))
        self._check_name(name := request.model or self.names[0])
        key = connection.state.key
        tenant = tenant_of(key, request.cache_salt, request.user, request.safety_identifier)
        job = self.worker.admit()
        try:
            job.start(await asyncio.to_thread(self.orders.make, request, tenant))
        except BaseException:
            job.close()
            raise
        watcher = asyncio.create_task(_close_when_gone(connection, job))
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)
        reply = Reply(job, name)
        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(
                reply.events(), headers=headers, media_type="text/event-stream"
            )
        return Response(await reply.whole(), media_type="application/json")

    async def _body(self, connection: Request) -> bytes:
        limit, body = _BODY_BYTES + _BODY_BYTES_A_TOKEN * self.orders.context, bytearray()
        if int(connection.headers.get("content-length", 0)) <= limit:
            async for piece in connection.stream():
                body += piece
                if len(body) > limit:
                    break
            else:
                return bytes(body)
        raise ApiError(413, f"the body is over {limit} bytes; send less", code="request_too_large")

    def _check_name(self, name: str) -> None:
        if name not in self.names:
            message = f"this server has only the model {self.names[0]!r}; ask for that one"
            raise ApiError(
                404, f"{message}, or add a name with --alias", "model", "model_not_found"
            )


async def _close_when_gone(connection: Request, job: Job) -> None:
    """The server also reports a disconnection once the reply is complete."""
    try:
        while (await connection.receive())["type"] != "http.disconnect":
            pass
    finally:
        job.close()

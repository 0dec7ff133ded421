"""The routes, from a request's bytes to a job and its reply."""

import asyncio
import socket
import time
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._text.template import Template
from .guard import Access
from .protocol import ApiError, ChatRequest, TextRequest
from .replies import Reply
from .worker import Job, Worker

_BODY_BYTES, _BODY_BYTES_A_TOKEN = 2**20, 16
_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions; a chat's is the rest of the context


class Server(uvicorn.Server):
    def __init__(self, worker: Worker, name: str, context: int, access: Access) -> None:
        app = _make_app(worker, name, context, access)
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
        self.worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.worker.close()  # first, or open replies would keep the server waiting
        await super().shutdown(sockets)


def _make_app(worker: Worker, name: str, context: int, access: Access) -> FastAPI:
    routes = _Routes(worker, name, context)

    async def guard(request: Request) -> None:
        access.check(request.headers)

    # No schema, and so no documentation pages, which would load scripts from the web.
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.text)
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        error = ApiError(error.status_code, f"{error.detail}; this server has {routes}")
    elif not isinstance(error, ApiError):
        error = ApiError(400, "the connection closed before the body's end")
    return JSONResponse(error.body, error.status)


class _Routes:
    def __init__(self, worker: Worker, name: str, context: int) -> None:
        self.worker, self.name, self.context = worker, name, context
        self.vocabulary = worker.model.get_input_embeddings().num_embeddings
        self.started = int(time.time())
        self.watchers: set[asyncio.Task[None]] = set()  # the loop itself holds them only weakly

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(self.name)]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        card = {"id": name, "object": "model", "created": self.started, "owned_by": "kvstream"}
        return card | {"max_model_len": self.context}

    async def chat(self, connection: Request) -> Response:
        return await self._answer(connection, ChatRequest.parse(await self._body(connection)))

    async def text(self, connection: Request) -> Response:
        return await self._answer(connection, TextRequest.parse(await self._body(connection)))

    async def _body(self, connection: Request) -> bytes:
        limit, body = _BODY_BYTES + _BODY_BYTES_A_TOKEN * self.context, bytearray()
        if int(connection.headers.get("content-length", 0)) <= limit:
            async for piece in connection.stream():
                body += piece
                if len(body) > limit:
                    break
            else:
                return bytes(body)
        raise ApiError(413, f"the body is over {limit} bytes; send less", code="request_too_large")

    async def _answer(self, connection: Request, request: ChatRequest | TextRequest) -> Response:
        self._check_name(request.model or self.name)
        self._check_ids("logit_bias", list(request.logit_bias or ()))
        chat = isinstance(request, ChatRequest)
        given = (
            request.conversation() if isinstance(request, ChatRequest) else request.only_prompt()
        )
        with self.worker.place():
            prompt = await asyncio.to_thread(self._tokens, given, "messages" if chat else "prompt")
        wanted = request.max_completion_tokens or request.max_tokens
        most = min(wanted or (self.context if chat else _TEXT_TOKENS), self.context - len(prompt))
        job = Job(self.worker.tokenizer, request, prompt, most, continues=not chat)
        self.worker.submit(job)
        watcher = asyncio.create_task(_cancel_when_gone(connection, job))
        self.watchers.add(watcher)
        watcher.add_done_callback(self.watchers.discard)
        reply = Reply(job, self.name, chat)
        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(
                reply.events(), headers=headers, media_type="text/event-stream"
            )
        return JSONResponse(await reply.whole())

    def _tokens(self, given: Any, param: str) -> list[int]:
        tokenizer = self.worker.tokenizer
        if param == "prompt":
            tokens = tokenizer.encode(given) if isinstance(given, str) else given
        elif not tokenizer.chat_template:
            raise ApiError(400, f"{self.name} has no chat template; use /v1/completions", param)
        else:
            try:
                tokens = Template(tokenizer, raw=False).tokens(given)
            except ValueError as error:
                raise ApiError(400, str(error), param) from None
        if not tokens:
            raise ApiError(400, f"{param} is empty; give it some text", param)
        if len(tokens) >= self.context:
            message = (
                f"the maximum context length is {self.context} tokens, with the answer, and the "
                f"prompt has {len(tokens)}; shorten it"
            )
            raise ApiError(400, message, param, "context_length_exceeded")
        self._check_ids(param, tokens)
        return list(tokens)

    def _check_ids(self, param: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise ApiError(400, f"{param} has a token outside 0 to {self.vocabulary - 1}", param)

    def _check_name(self, name: str) -> None:
        if name != self.name:
            message = f"this server has only the model {self.name!r}; ask for that one"
            raise ApiError(404, message, "model", "model_not_found")


async def _cancel_when_gone(connection: Request, job: Job) -> None:
    """The server also reports a disconnection once the reply is complete."""
    try:
        while (await connection.receive())["type"] != "http.disconnect":
            pass
    finally:
        job.cancel()

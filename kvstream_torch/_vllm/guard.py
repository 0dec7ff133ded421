"""Who may call vLLM's server, and whose cached prompts a request may share.

vLLM's own check of keys covers only some routes, and only some of its routes take a `cache_salt`.
So this guards every route, and salts each request where it enters the engine.
"""

import json
import os
import secrets
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from copy import copy
from functools import cached_property, partial
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import envs
from vllm.v1.engine import EngineCoreRequest

from .._base.tenants import tenant_of, user_of


class _Caller:
    """An HTTP request's key, and a copy of its body as vLLM reads it."""

    def __init__(self, key: str | None, receive: Receive) -> None:
        self._key, self._receive, self._body = key, receive, bytearray()

    async def receive(self) -> Message:
        message = await self._receive()
        self._body += message.get("body", b"")
        return message

    def tenant(self, cache_salt: str | None) -> str:
        return tenant_of(self._key, cache_salt, *self._names)

    @cached_property
    def _names(self) -> tuple[str | None, str | None]:
        """Its `user` and `safety_identifier`."""
        body, self._body = self._body, bytearray()
        try:
            fields = json.loads(body)
        except ValueError:  # a form, or a WebSocket
            return None, None
        user = fields.get("user")
        match fields:
            case {"metadata": {"user_id": str(user_id)}} if not user:
                user = user_of(user_id)
        return user, fields.get("safety_identifier")


# vLLM hands nothing of an HTTP request down to its engine, but the request's tasks inherit this.
_caller: ContextVar[_Caller] = ContextVar("caller")


class VllmGuard:
    """ASGI middleware, for vLLM's --middleware. Name it last, so that it runs first."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._is_salting = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_open(scope):
            return await self.app(scope, receive, send)
        state = scope["app"].state
        keys = _server_keys(state.args.api_key)
        key = _matching_key(keys, Headers(scope=scope))
        if keys and key is None:
            message = "the API key is wrong or missing; send 'Authorization: Bearer KEY'"
            return await _error(401, "invalid_api_key", message)(scope, receive, send)
        if keys and key != keys[0] and get_route_path(scope).startswith("/metrics"):
            message = "the metrics count every tenant's requests, and need the server's first key"
            return await _error(403, "permission_denied", message)(scope, receive, send)
        if not self._is_salting:  # the engine does not exist yet when the middleware is made
            core = state.engine_client.engine_core
            core.add_request_async = partial(_add_salted, core.add_request_async)
            self._is_salting = True
        previous = _caller.set(caller := _Caller(key, receive))
        try:
            await self.app(scope, caller.receive, send)
        finally:
            _caller.reset(previous)


async def _add_salted(add: Callable[[Any], Awaitable[None]], request: EngineCoreRequest) -> None:
    if caller := _caller.get(None):
        request = copy(request)
        request.cache_salt = caller.tenant(request.cache_salt) or None
    await add(request)


def _is_open(scope: Scope) -> bool:
    """A browser's preflight cannot carry a key. vLLM answers it before any route."""
    asked = {"origin", "access-control-request-method"} <= set(Headers(scope=scope))
    return get_route_path(scope) == "/health" or (scope.get("method") == "OPTIONS" and asked)


def _server_keys(flagged: list[str] | None) -> list[str]:
    """vLLM's own rule, as its check is then in force too; or else ours, one to a line."""
    theirs = [key for key in flagged or [envs.VLLM_API_KEY] if key]
    return theirs or os.environ.get("KVSTREAM_API_KEY", "").splitlines()


def _matching_key(keys: list[str], headers: Headers) -> str | None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    sent = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    for candidate in filter(None, sent):
        for key in keys:
            if secrets.compare_digest(candidate.encode(), key.encode()):
                return key
    return None


def _error(status: int, code: str, message: str) -> JSONResponse:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return JSONResponse({"error": error}, status)

"""A request's body: its size, and its JSON as typed objects, with errors that name the field."""

import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from .errors import ApiError

_BYTES, _BYTES_A_TOKEN = 2**20, 16
_IMAGE_BYTES = 2**26  # beside those: an agent sends every screenshot again with each turn
_BASE64 = re.compile(rb'(?:"data": ?"|;base64,)[\w+/\\]+')
_MAX_NAMED = 32  # fields in one error

T = TypeVar("T")
# Left to itself, pydantic keeps an error of about a kilobyte for each wrong item.
Items = Annotated[list[T], Field(fail_fast=True)]
Json = dict[str, Any]


async def read_body(pieces: AsyncIterator[bytes], announced: int, context: int) -> bytes:
    limit, body = _BYTES + _BYTES_A_TOKEN * context, bytearray()
    message = f"a body may have {limit} bytes, and {_IMAGE_BYTES} more in images; send less"
    too_large = ApiError(413, message, code="request_too_large")
    if announced > limit + _IMAGE_BYTES:
        raise too_large
    async for piece in pieces:
        body += piece
        if len(body) > limit + _IMAGE_BYTES:
            raise too_large
    if len(body) > limit and _is_over(limit, body):
        raise too_large
    return bytes(body)


def _is_over(limit: int, body: bytearray) -> bool:
    """Whether more than `limit` bytes lie outside images."""
    outside = end = 0
    for image in _BASE64.finditer(body):
        outside, end = outside + image.start() - end + len('"data":"'), image.end()
        if outside > limit:
            return True
    return outside + len(body) - end > limit


class JsonObject(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @classmethod
    def read(cls, given: Json, place: str) -> Self:
        """For a part of a body, at `place`, whose kind is known only from its `type`."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = _malformed(error)
            raise _refusal({f"{place}.{path}": faults[path] for path in faults}) from None


class Body(JsonObject):
    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Its one error names all that is wrong with the fields' names and types."""
        body = body.removeprefix(b"\xef\xbb\xbf")
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            unknown: Json = {}
            with suppress(ValueError, AttributeError):  # the body is no JSON object
                unknown = {k: v for k, v in from_json(body).items() if k not in cls.model_fields}
            raise _refusal(_malformed(error) | dict(cls._refused_among(unknown))) from None
        if faults := dict(parsed._refused()):
            raise _refusal(faults, "unsupported_parameter")
        return parsed

    def _refused(self) -> Iterator[tuple[str, str]]:
        """The fields that cannot be honoured, each with its reason."""
        return self._refused_among(self.model_extra or {})

    @classmethod
    def _refused_among(cls, unknown: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        return iter(())


def _malformed(error: ValidationError) -> dict[str, str]:
    """Of the types that a field may have, the one that matched furthest explains it best."""
    faults: dict[Any, tuple[str, str]] = {}
    for fault in sorted(error.errors(include_input=False), key=lambda fault: -len(fault["loc"])):
        # A path also has a step for each choice of type, such as "str" or "list[int]".
        steps = (s for s in fault["loc"] if not re.search(r"\[|^(str|bool)$|-int$", str(s)))
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in steps)
        faults.setdefault(fault["loc"][:1], (path.removeprefix("."), fault["msg"]))
    return dict(faults.values())


def _refusal(faults: dict[str, str], code: str | None = None) -> ApiError:
    params = list(faults)
    lines = [f"{param or 'the body'}: {faults[param]}" for param in params[:_MAX_NAMED]]
    if len(params) > _MAX_NAMED:
        lines.append(f"and {len(params) - _MAX_NAMED} more")
    return ApiError(400, "\n".join(lines), params[0] or None, code)

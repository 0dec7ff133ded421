"""OpenAI's requests. A field is honoured, or changes nothing, or is refused by name."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError
from pydantic_core import from_json

from .._base.options import SEEDS
from .errors import ApiError

MAX_CHOICES = 1024  # prompts times n
_MAX_MESSAGES = 2**14  # many chat templates take quadratic time
_MAX_TOOLS = 1024
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024
_MAX_NAMED = 32  # fields in one error

_IGNORED = {  # they cannot change the answer
    "annotations",
    "cache_control",
    "cache_prompt",
    "include_obfuscation",
    "metadata",
    "parallel_tool_calls",
    "parsed",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "provider_specific_fields",
    "service_tier",
    "store",
}
_NEUTRAL: dict[str, list[Any]] = {  # where a route lacks the field, the values that ask for nothing
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
}

T = TypeVar("T")
# Left to itself, pydantic keeps an error of about a kilobyte for each wrong item.
_List = Annotated[list[T], Field(fail_fast=True)]
_Biases = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]


class _Object(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)


class _StreamOptions(_Object):
    include_usage: bool | None = None


class _JsonSchema(_Object):
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class Request(_Object):
    """None leaves a setting to the checkpoint's generation config, and then to OpenAI's default."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: _Biases | None = None
    seed: int | None = Field(None, ge=SEEDS[0], le=SEEDS[-1])
    stop: str | _List[str] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    cache_salt: str | None = None  # these three name a tenant
    user: str | None = None
    safety_identifier: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Its one error names all that is wrong with the fields' names and types."""
        body = body.removeprefix(b"\xef\xbb\xbf")
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            unknown: dict[str, Any] = {}
            with suppress(ValueError, AttributeError):  # the body is no JSON object
                unknown = {k: v for k, v in from_json(body).items() if k not in cls.model_fields}
            raise _refusal(_malformed(error) | dict(_unsupported(unknown))) from None
        if faults := dict(request._unsupported()):
            raise _refusal(faults, "unsupported_parameter")
        stops = request.stops
        if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_LENGTH for stop in stops):
            message = f"stop takes up to {_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters"
            raise ApiError(400, message, "stop")
        return request

    @property
    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list at each place. None asks for no logprobs."""
        raise NotImplementedError

    def _unsupported(self) -> Iterator[tuple[str, str]]:
        yield from _unsupported(self.model_extra)
        for name in ("stream_options", "response_format"):
            if part := getattr(self, name):
                yield from _unsupported(part.model_extra, f"{name}.")


class _Part(_Object):
    type: str
    text: str | None = None
    refusal: str | None = None


class _CalledFunction(_Object):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[_List[_Part], Field(max_length=_MAX_MESSAGES)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as some clients name it
    tool_calls: Annotated[_List[ToolCall], Field(max_length=_MAX_TOOLS)] | None = None
    tool_call_id: str | None = None


class _Function(_Object):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Object):
    type: Literal["function"]
    function: _Function


class _Allowed(_Object):
    mode: Literal["auto", "required"]
    tools: Annotated[_List[Tool], Field(max_length=_MAX_TOOLS)]


class _AllowedTools(_Object):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


def _kind_of_choice(value: Any) -> str:
    if not isinstance(value, dict):
        return "[mode]"
    return "[some]" if value.get("type") == "allowed_tools" else "[one]"


_ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("[mode]")]
    | Annotated[Tool, Tag("[one]")]
    | Annotated[_AllowedTools, Tag("[some]")],
    Discriminator(_kind_of_choice),
]


class ChatRequest(Request):
    messages: _List[Message] = Field(min_length=1, max_length=_MAX_MESSAGES)
    tools: Annotated[_List[Tool], Field(max_length=_MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    reasoning_effort: str | None = Field(None, pattern=r"^\w{1,32}$")
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    def _unsupported(self) -> Iterator[tuple[str, str]]:
        yield from super()._unsupported()
        if self.top_logprobs and not self.logprobs:
            yield "top_logprobs", "it needs logprobs to be true"
        for i, message in enumerate(self.messages):
            yield from _unsupported(message.model_extra, f"messages[{i}].")
            for part in message.content if isinstance(message.content, list) else ():
                if part.type in ("text", "refusal") and getattr(part, part.type) is None:
                    yield f"messages[{i}].content", f"a part of type {part.type} has no {part.type}"


class TextRequest(Request):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool | None = None
    logprobs: bool | Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def alternatives(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    @property
    def prompts(self) -> list[Any]:
        """Each is a text, or a list of token ids."""
        prompt = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_one else list(prompt)


def _unsupported(extras: Mapping[str, Any] | None, place: str = "") -> Iterator[tuple[str, str]]:
    for name, value in (extras or {}).items():
        neutral = _NEUTRAL.get(name, [])
        if not (value is None or value in neutral or name in _IGNORED):
            yield place + name[:80], f"not supported{' with that value' * bool(neutral)}; omit it"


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

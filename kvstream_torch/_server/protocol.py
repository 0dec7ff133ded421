"""The inner request, which is OpenAI's for a chat or a completion; `apis` translates the others.

A field is honoured, or changes nothing, or is refused by name.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from .._base.options import SEEDS
from .body import Body, Items, JsonObject

MAX_CHOICES = 1024  # prompts times n
MAX_MESSAGES = 2**14  # many chat templates take quadratic time
_MAX_TOOLS = 1024
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024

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

ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
_Biases = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]


class _StreamOptions(JsonObject):
    include_usage: bool | None = None


class _JsonSchema(JsonObject):
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class CommonFields(Body):
    """The fields that every protocol takes under one name. None leaves a setting to the
    checkpoint's generation config, and then to OpenAI's default."""

    model: str | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = Field(None, ge=SEEDS[0], le=SEEDS[-1])
    stream: bool | None = None
    cache_salt: str | None = None  # these three name a tenant
    user: str | None = None
    safety_identifier: str | None = None


class Request(CommonFields):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=128)
    logit_bias: _Biases | None = None
    stop: str | Items[str] | None = None
    response_format: ResponseFormat | None = None
    stream_options: _StreamOptions | None = None

    @property
    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list at each place. None asks for no logprobs."""
        raise NotImplementedError

    def _refused(self) -> Iterator[tuple[str, str]]:
        yield from super()._refused()
        for name in ("stream_options", "response_format"):
            if part := getattr(self, name):
                yield from _unsupported(part.model_extra, f"{name}.")
        stops = self.stops
        if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_LENGTH for stop in stops):
            yield "stop", f"it takes up to {_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters"

    @classmethod
    def _refused_among(cls, unknown: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        return _unsupported(unknown)


class _Part(JsonObject):
    type: str
    text: str | None = None
    refusal: str | None = None


class _CalledFunction(JsonObject):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(JsonObject):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[Items[_Part], Field(max_length=MAX_MESSAGES)] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as some clients name it
    tool_calls: Annotated[Items[ToolCall], Field(max_length=_MAX_TOOLS)] | None = None
    tool_call_id: str | None = None


class _Function(JsonObject):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(JsonObject):
    type: Literal["function"]
    function: _Function


class _Allowed(JsonObject):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[Tool], Field(max_length=_MAX_TOOLS)]


class _AllowedTools(JsonObject):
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
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Annotated[Items[Tool], Field(max_length=_MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    reasoning_effort: str | None = Field(None, pattern=r"^\w{1,32}$")
    chat_template_kwargs: dict[str, Any] | None = None
    _deferred: frozenset[str] = frozenset()

    def defer(self, names: Iterable[str]) -> None:
        """These tools may be called, but a message describes them, once they are needed. Templates
        list tools first, so adding one there would make the whole prompt be read again."""
        self._deferred = frozenset(names)

    @property
    def listed_tools(self) -> list[Tool]:
        return [tool for tool in self.tools or () if tool.function.name not in self._deferred]

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    def _refused(self) -> Iterator[tuple[str, str]]:
        yield from super()._refused()
        if self.top_logprobs and not self.logprobs:
            yield "top_logprobs", "it needs logprobs to be true"
        for i, message in enumerate(self.messages):
            yield from _unsupported(message.model_extra, f"messages[{i}].")
            for part in message.content if isinstance(message.content, list) else ():
                if part.type in ("text", "refusal") and getattr(part, part.type) is None:
                    yield f"messages[{i}].content", f"a part of type {part.type} has no {part.type}"


class TextRequest(Request):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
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

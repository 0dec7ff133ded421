"""OpenAI's requests and errors. A field is honoured, or changes nothing, or is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .._base.options import SEEDS

_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024
_IGNORED = {  # they label a request for OpenAI's own accounts, or apply only to tools
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "user",
}
_NEUTRAL: dict[str, list[Any]] = {  # the values that ask for nothing beyond what we do
    "annotations": [[]],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_obfuscation": [False],
    "logprobs": [False],
    "modalities": [["text"]],
    "n": [1],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Object(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    def refuse_extras(self, place: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            neutral = _NEUTRAL.get(name, [])
            # The types matter: logprobs=0 asks for each chosen token's, and False for none.
            idle = any(type(value) is type(other) and value == other for other in neutral)
            if not (value is None or idle or name in _IGNORED):
                param = place + name[:80]
                message = f"{param} is not supported{' with that value' * bool(neutral)}"
                raise ApiError(400, f"{message}; leave it out", param, "unsupported_parameter")


class _StreamOptions(_Object):
    include_usage: bool | None = None


class Request(_Object):
    """None leaves a setting to the checkpoint's generation config, and then to OpenAI's default."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(None, ge=SEEDS[0], le=SEEDS[-1])
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise _malformed(error) from None
        request.refuse_extras()
        if request.stream_options:
            request.stream_options.refuse_extras("stream_options.")
        stops = request.stops
        if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_LENGTH for stop in stops):
            message = f"stop takes up to {_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters"
            raise ApiError(400, message, "stop")
        return request

    @property
    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


class _Part(BaseModel):
    type: str
    text: str | None = None


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    name: str | None = None

    def for_template(self, place: str) -> dict[str, str]:
        self.refuse_extras(f"{place}.")
        content, param = self.content, f"{place}.content"
        if content is None and self.role != "assistant":
            raise ApiError(400, f"{param} is missing", param)
        if isinstance(content, list):
            for part in content:
                if part.type != "text" or part.text is None:
                    message = f"{param} has a part of type {part.type[:80]!r} and no usable text"
                    raise ApiError(400, f"{message}; only text parts are supported", param)
            content = "\n".join(part.text or "" for part in content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content or ""} | ({"name": self.name} if self.name else {})


class ChatRequest(Request):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)

    def conversation(self) -> list[dict[str, str]]:
        return [each.for_template(f"messages[{i}]") for i, each in enumerate(self.messages)]


class TextRequest(Request):
    prompt: str | list[Any]

    def only_prompt(self) -> str | list[int]:
        prompt = self.prompt
        if len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, list) and any(type(token) is not int for token in prompt):
            message = "prompt must be one text or one list of token ids; send a request for each"
            raise ApiError(400, message, "prompt")
        return prompt


def _malformed(error: ValidationError) -> ApiError:
    """Of the alternatives that a field has, the one that matched furthest explains it best."""
    fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
    steps = (step for step in fault["loc"] if step != "str" and "[" not in str(step))
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in steps)
    param = path.removeprefix(".") or None
    return ApiError(400, f"{param or 'the body'}: {fault['msg']}", param)

"""OpenAI's requests to /v1/responses, and their translation."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from ..body import Items, Json, JsonObject
from ..errors import ApiError
from ..protocol import ChatRequest, CommonFields, ToolName
from .translation import FILE, IMAGE, Translation, text_part, unreadable

_STATELESS = "this server stores no responses; send the whole conversation in input"
_NO_LOGPROBS = "log probabilities come only from /v1/chat/completions and /v1/completions"
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "this server stores no responses; wait for the reply, or stream it",
    "prompt": "this server stores no prompts; send the text as instructions",
    "top_logprobs": _NO_LOGPROBS,
}
_IDLE = (
    *_REFUSED,  # where they ask for nothing
    "client_metadata",
    "max_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
    "stream_options",
    "truncation",
)
_OUTER_FIELDS = {"messages": "input", "response_format": "text.format"}
_HOSTED_ITEMS = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "web_search_call",
)

_Content = str | Items[Json]


class _TextContent(JsonObject):
    text: str


class _Refusal(JsonObject):
    refusal: str


class _MessageItem(JsonObject):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _ReasoningItem(JsonObject):
    content: Items[_TextContent] | None = None
    summary: Items[_TextContent] | None = None


class _CallItem(JsonObject):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None  # a custom tool's


class _OutputItem(JsonObject):
    call_id: str
    output: _Content


class _InputFormat(JsonObject):
    syntax: str | None = None
    definition: str | None = None


class OfferedTool(JsonObject):
    """A custom tool takes one text. The model sees it as a function of one string, `input`."""

    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _InputFormat | None = None

    @property
    def schema_of_arguments(self) -> Json | None:
        if self.type == "function":
            return self.parameters
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format and self.format.definition:
            syntax, definition = self.format.syntax, self.format.definition
            text["description"] += f" It must match this {syntax} grammar:\n{definition}"
        return {"type": "object", "properties": {"input": text}, "required": ["input"]}


class _Namespace(JsonObject):
    name: ToolName
    description: str | None = None
    tools: Items[OfferedTool]


class _ToolSubset(JsonObject):
    mode: Literal["auto", "required"]
    tools: Items[OfferedTool]


class _Reasoning(JsonObject):
    effort: str | None = None
    summary: str | None = None


class _TextFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class _TextConfig(JsonObject):
    format: _TextFormat | None = None


class ResponsesRequest(CommonFields):
    input: _Content
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _TextConfig | None = None
    include: Items[str] | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None

    def inner(self, log: Callable[[str], object]) -> ChatRequest:
        translation = Translation(log)
        if self.instructions:
            translation.say("system", [text_part(self.instructions)])
        if isinstance(self.input, str):
            translation.say("user", [text_part(self.input)])
        else:
            for i, item in enumerate(self.input):
                _add_item(translation, item, f"input[{i}]")
        for given in self.tools or ():
            if (kind := given.get("type")) not in ("function", "custom", "namespace"):
                translation.leave_out("the hosted tool", kind)
        for name, tool in self.offered:
            translation.offer(name, tool.description, tool.schema_of_arguments, tool.strict)
        return translation.request(
            self,
            _IDLE,
            max_tokens=self.max_output_tokens,
            tool_choice=_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=_response_format(self.text.format if self.text else None),
            reasoning_effort=self.reasoning and self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    @cached_property
    def offered(self) -> list[tuple[str, OfferedTool]]:
        """The tools that the client runs, each with the name that the model sees."""
        tools = []
        for i, given in enumerate(self.tools or ()):
            if given.get("type") in ("function", "custom"):
                tools.append(OfferedTool.read(given, f"tools[{i}]"))
            elif given.get("type") == "namespace":
                tools += _members(_Namespace.read(given, f"tools[{i}]"))
        return [(_full_name(tool), tool) for tool in tools]

    def _refused(self) -> Iterator[tuple[str, str]]:
        yield from super()._refused()
        if "message.output_text.logprobs" in (self.include or ()):
            yield "include", _NO_LOGPROBS
        if self.input == [] and not self.instructions:
            yield "input", "it is empty; give it a message"

    @classmethod
    def _refused_among(cls, unknown: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        return ((name, reason) for name, reason in _REFUSED.items() if unknown.get(name))


def in_responses_terms(error: ApiError) -> ApiError:
    """An error about the inner request names that one's field."""
    field = re.split(r"\W", error.param or "")[0]
    return ApiError(error.status, str(error), _OUTER_FIELDS.get(field, error.param), error.code)


def _members(namespace: _Namespace) -> Iterator[OfferedTool]:
    """The first also carries the namespace's description, which has no other place."""
    for i, tool in enumerate(namespace.tools):
        texts = namespace.description if i == 0 else None, tool.description
        description = "\n\n".join(filter(None, texts))
        yield tool.model_copy(update={"namespace": namespace.name, "description": description})


def _full_name(tool: OfferedTool | _CallItem) -> str:
    return f"{tool.namespace}.{tool.name}" if tool.namespace else tool.name


def _add_item(translation: Translation, item: Json, place: str) -> None:
    match item.get("type") or ("message" if "id" not in item or "role" in item else None):
        case "message":
            message = _MessageItem.read(item, place)
            translation.say(message.role, _parts(message.content, f"{place}.content"))
        case "reasoning":
            reasoning = _ReasoningItem.read(item, place)
            for part in reasoning.content or reasoning.summary or ():
                translation.think(part.text)
        case "function_call" | "custom_tool_call":
            call = _CallItem.read(item, place)
            arguments = (call.arguments or "{}") if call.input is None else {"input": call.input}
            translation.call(call.call_id, _full_name(call), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = _OutputItem.read(item, place)
            translation.result(result.call_id, _parts(result.output, f"{place}.output"))
        case "item_reference" | None:
            message_text = f"{place} refers to an earlier item, but {_STATELESS}, with store: false"
            raise ApiError(400, message_text, place, "unsupported_parameter")
        case kind if kind in _HOSTED_ITEMS:
            translation.leave_out("a hosted tool's", kind)
        case kind:
            raise unreadable(kind, place)


def _parts(content: _Content, place: str) -> Iterator[Json]:
    for i, part in enumerate([text_part(content)] if isinstance(content, str) else content):
        match part.get("type"):
            case "input_text" | "output_text" | "text":
                yield text_part(_TextContent.read(part, f"{place}[{i}]").text)
            case "refusal":
                yield text_part(_Refusal.read(part, f"{place}[{i}]").refusal)
            case "input_image":
                yield IMAGE
            case "input_file" | "input_audio":
                yield FILE
            case kind:
                raise unreadable(kind, f"{place}[{i}]")


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    def named(tool: OfferedTool) -> Json:
        return {"type": "function", "function": {"name": _full_name(tool)}}

    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return named(OfferedTool.read(choice, "tool_choice"))
    subset = _ToolSubset.read(choice, "tool_choice")
    allowed = {"mode": subset.mode, "tools": list(map(named, subset.tools))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _response_format(wanted: _TextFormat | None) -> Json | None:
    if wanted is None:
        return None
    if wanted.type == "json_schema" and wanted.definition is None:
        raise ApiError(400, "text.format.schema is missing", "text.format.schema")
    schema = {"schema": wanted.definition, "strict": wanted.strict}
    return {"type": wanted.type, "json_schema": schema}

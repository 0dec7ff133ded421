"""Anthropic's requests to /v1/messages, and their translation."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from pydantic import Field

from ..._base.tenants import user_of
from ..body import Items, Json, JsonObject
from ..errors import ApiError
from ..protocol import MAX_MESSAGES, ChatRequest, CommonFields, ToolName
from .translation import FILE, IMAGE, Translation, text_part, unreadable

_IDLE = ("cache_control", "context_management", "diagnostics", "inference_geo", "service_tier")
# Claude Code begins its system prompt with this line, which differs in every conversation.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_HOSTED_BLOCK = re.compile(r"(server|mcp)_tool_use|\w+_tool_result")
_MODES = {"auto": "auto", "any": "required", "none": "none"}

_Blocks = str | Items[Json]


class _Text(JsonObject):
    text: str


class _ThinkingBlock(JsonObject):
    thinking: str


class _ToolUse(JsonObject):
    id: str
    name: str
    input: Json


class _ToolResult(JsonObject):
    tool_use_id: str
    content: _Blocks | None = None
    is_error: bool | None = None


class _ToolReference(JsonObject):
    tool_name: str


class _DocumentSource(JsonObject):
    type: str
    data: str | None = None
    content: _Blocks | None = None


class _Document(JsonObject):
    source: _DocumentSource
    title: str | None = None
    context: str | None = None


class _SearchResult(JsonObject):
    source: str
    title: str
    content: _Blocks


class _InputMessage(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: _Blocks


class _ClientTool(JsonObject):
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "none", "tool"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingMode(JsonObject):
    type: str


class _OutputFormat(JsonObject):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(JsonObject):
    effort: str | None = None
    format: _OutputFormat | None = None


class _Metadata(JsonObject):
    user_id: str | None = None


class MessagesRequest(CommonFields):
    messages: Items[_InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: _Blocks | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Items[str] | None = None
    tools: Items[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingMode | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None  # the earlier name of output_config.format
    metadata: _Metadata | None = None
    chat_template_kwargs: Json | None = None

    def inner(self, log: Callable[[str], object]) -> ChatRequest:
        translation, tools = Translation(log), []
        for i, given in enumerate(self.tools or ()):
            if given.get("type") in (None, "custom"):
                tools.append(tool := _ClientTool.read(given, f"tools[{i}]"))
                translation.offer(tool.name, tool.description, tool.input_schema, tool.strict)
            else:
                translation.leave_out("the hosted tool", given["type"])
        deferred = {tool.name: tool for tool in tools if tool.defer_loading}
        hosted_search = any("tool_search" in str(each.get("type")) for each in self.tools or ())
        if hosted_search or len(deferred) == len(tools):  # the model could not find them
            deferred = {}
        if system := list(_system_parts(self.system or "")):
            translation.say("system", system)
        unseen = dict(deferred)
        for i, turn in enumerate(self.messages):
            _add_turn(translation, turn, f"messages[{i}].content", unseen)
        config, choice = self.output_config or _OutputConfig(), self.tool_choice
        thinks = bool(self.thinking and self.thinking.type != "disabled")
        request = translation.request(
            self,
            _IDLE,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            user=user_of(self.metadata.user_id if self.metadata else None) or self.user,
            tool_choice=choice and _tool_choice(choice),
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
            response_format=_response_format(config.format or self.output_format),
            reasoning_effort=config.effort,
            chat_template_kwargs={"enable_thinking": thinks} | (self.chat_template_kwargs or {}),
        )
        request.defer(deferred)
        return request


def _system_parts(system: _Blocks) -> Iterator[Json]:
    for part in _parts(system, "system"):
        if "text" not in part:
            yield part
        elif text := _BILLING.sub("", part["text"]):
            yield text_part(text)


def _add_turn(
    translation: Translation, turn: _InputMessage, place: str, unseen: dict[str, _ClientTool]
) -> None:
    """Results come before the rest of their message, as they must follow their calls."""
    parts: list[Json] = []
    answered = False
    for at, block in _placed(turn.content, place):
        match turn.role, block.get("type"):
            case "assistant", "thinking":
                translation.think(_ThinkingBlock.read(block, at).thinking)
            case "assistant", "redacted_thinking":  # only Anthropic can read it
                pass
            case "assistant", "tool_use":
                use = _ToolUse.read(block, at)
                translation.call(use.id, use.name, use.input)
            case "assistant", str(kind) if _HOSTED_BLOCK.fullmatch(kind):
                translation.leave_out("a hosted tool's", kind)
            case "user", "tool_result":
                result, answered = _ToolResult.read(block, at), True
                failure = [text_part("Error:")] if result.is_error else []
                content = _result_parts(result.content or "", f"{at}.content", unseen)
                translation.result(result.tool_use_id, [*failure, *content])
            case _:
                parts += _block_parts(block, at)
    if parts or not answered:
        translation.say(turn.role, parts)


def _placed(content: _Blocks, place: str) -> Iterator[tuple[str, Json]]:
    blocks = [text_part(content)] if isinstance(content, str) else content
    return ((f"{place}[{i}]", block) for i, block in enumerate(blocks))


def _parts(content: _Blocks, place: str) -> Iterator[Json]:
    for at, block in _placed(content, place):
        yield from _block_parts(block, at)


def _result_parts(content: _Blocks, place: str, unseen: dict[str, _ClientTool]) -> Iterator[Json]:
    """The first reference to a deferred tool describes it, and takes it from `unseen`."""
    for at, block in _placed(content, place):
        if block.get("type") != "tool_reference":
            yield from _block_parts(block, at)
            continue
        name = _ToolReference.read(block, at).tool_name
        yield text_part(f"You can call the tool {name}.")
        if tool := unseen.pop(name, None):
            described = {"description": tool.description, "parameters": tool.input_schema}
            yield text_part(json.dumps({"name": name, **described}, ensure_ascii=False))


def _block_parts(block: Json, place: str) -> Iterator[Json]:
    match block.get("type"):
        case "text":
            yield text_part(_Text.read(block, place).text)
        case "image":
            yield IMAGE
        case "document":
            document = _Document.read(block, place)
            source = document.source
            yield from map(text_part, filter(None, (document.title, document.context)))
            if source.type in ("text", "content"):
                yield from _parts(source.data or source.content or "", f"{place}.source.content")
            else:
                yield FILE
        case "search_result":
            found = _SearchResult.read(block, place)
            yield text_part(f"{found.title} ({found.source})")
            yield from _parts(found.content, f"{place}.content")
        case kind:
            raise unreadable(kind, place)


def _tool_choice(choice: _ToolChoice) -> Any:
    if choice.type != "tool":
        return _MODES[choice.type]
    if choice.name is None:
        raise ApiError(400, "tool_choice.name is missing", "tool_choice.name")
    return {"type": "function", "function": {"name": choice.name}}


def _response_format(wanted: _OutputFormat | None) -> Json | None:
    if wanted is None:
        return None
    return {"type": "json_schema", "json_schema": {"schema": wanted.definition, "strict": True}}

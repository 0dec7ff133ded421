"""From a request's messages and tools to what chat templates read."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from ..errors import ApiError
from ..protocol import Message, Tool, ToolCall
from .calls import HARMONY, Convention

Turn = dict[str, Any]


def conversation(messages: Sequence[Message], convention: Convention | None) -> list[Turn]:
    turns = []
    names: dict[str, str] = {}  # of the called tools, by the call's id
    for i, message in enumerate(messages):
        turn = _turn(message, f"messages[{i}]")
        if message.tool_calls:
            turn["tool_calls"] = [
                _call(call, convention, f"messages[{i}].tool_calls[{j}]")
                for j, call in enumerate(message.tool_calls)
            ]
            names |= {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
            if convention is HARMONY and turn["content"]:  # its template takes one or the other
                turn.pop("reasoning_content", None)
        if message.role == "tool":
            if message.tool_call_id is None:
                param = f"messages[{i}].tool_call_id"
                raise ApiError(400, f"{param} is missing", param)
            turn["tool_call_id"] = number = _id(message.tool_call_id, convention)
            turn |= {"name": names[number]} if number in names else {}
        turns.append(turn)
    turns = list(_results_in_order(turns))
    return list(_one_call_each(turns)) if convention and convention.one_call else turns


def reasoning_in_content(turn: Turn) -> Turn:
    if not (reasoning := turn.get("reasoning_content")):
        return turn
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": turn["content"]}]
    return turn | {"content": parts}


def tool_description(tool: Tool) -> dict[str, Any]:
    """Several templates fail on a tool that lacks a description or parameters."""
    function = tool.function
    described = {"name": function.name, "description": function.description or ""}
    parameters = function.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": described | {"parameters": parameters}}


def _turn(message: Message, place: str) -> Turn:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"{place}.content is missing", f"{place}.content")
    if isinstance(content, list):
        content = "\n".join(getattr(part, part.type) for part in content)
    role = "system" if message.role == "developer" else message.role
    more = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    turn = {"role": role, "content": content or message.refusal or ""}
    return turn | {key: value for key, value in more.items() if value}


def _call(call: ToolCall, convention: Convention | None, place: str) -> dict[str, Any]:
    arguments: Any = call.function.arguments or {}
    try:
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        param = f"{place}.function.arguments"
        raise ApiError(400, f"{param} must hold a JSON object", param)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _id(call.id or place, convention), "type": "function", "function": function}


def _id(given: str, convention: Convention | None) -> str:
    if convention and convention.short_ids and not (len(given) == 9 and given.isalnum()):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _results_in_order(turns: list[Turn]) -> Iterator[Turn]:
    """Most templates write no ids, so only its place tells which call a result answers."""
    places: dict[str, int] = {}
    results: list[Turn] = []
    for turn in [*turns, None]:
        if turn and turn["role"] == "tool":
            results.append(turn)
            continue
        yield from sorted(results, key=lambda result: places.get(result["tool_call_id"], 0))
        if turn:
            yield turn
            places = {call["id"]: i for i, call in enumerate(turn.get("tool_calls", ()))}
            results = []


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """A message with several calls becomes one for each, followed by its result."""
    later: list[dict[str, Any]] = []
    for turn in turns:
        answered = [i for i, call in enumerate(later) if call["id"] == turn.get("tool_call_id")]
        due = len(later) if turn["role"] != "tool" else answered[0] + 1 if answered else 0
        yield from (_with_call({"role": "assistant", "content": ""}, call) for call in later[:due])
        later = later[due:]
        if calls := turn.get("tool_calls"):
            turn, later = _with_call(turn, calls[0]), calls[1:]
        yield turn
    yield from (_with_call({"role": "assistant", "content": ""}, call) for call in later)


def _with_call(turn: Turn, call: dict[str, Any]) -> Turn:
    return turn | {"tool_calls": [call]}

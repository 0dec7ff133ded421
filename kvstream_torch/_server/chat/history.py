"""From a request's messages to turns of one regular form, whatever the model."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from ..errors import ApiError
from ..protocol import Message, ToolCall
from .style import Style

Turn = dict[str, Any]

_KINDS = {"image_url": "an image", "input_audio": "a recording", "file": "a file"}


def conversation(messages: Sequence[Message], style: Style) -> list[Turn]:
    """Each has a role and a text. A call's results follow it at once, in the order of the calls."""
    _check_question(messages)
    turns: list[Turn] = []
    for i, message in enumerate(messages):
        turn = _turn(message, style, f"messages[{i}]")
        if "tool_calls" in turn and turns and is_said(turns[-1]):  # some clients send words apart
            turn = joined(turns.pop(), turn)
        turns.append(turn)
    return list(_results_after_calls(turns))


def is_said(turn: Turn) -> bool:
    """Whether it is the assistant's, and has no calls."""
    return turn["role"] == "assistant" and "tool_calls" not in turn


def joined(first: Turn, second: Turn) -> Turn:
    """One turn with the texts of both, and the role of the first."""
    texts = {
        field: "\n\n".join(filter(None, (first.get(field), second.get(field))))
        for field in ("content", "reasoning_content")
        if field in first or field in second
    }
    return second | first | texts


def aside(tag: str, text: str) -> Turn:
    """For a text that cannot keep its role. It is the user's until `tucked` finds it a place."""
    return {"role": "user", "content": f"<{tag}>\n{text}\n</{tag}>"}


def tucked(turns: list[Turn], turn: Turn) -> None:
    """Adds the user's `turn` to the end of a conversation. After a tool's result it is a part of
    that, since a new question makes many templates drop the reasoning before it."""
    if turns and turns[-1]["role"] in ("user", "tool"):
        turn = joined(turns.pop(), turn)
    turns.append(turn)


def _check_question(messages: Sequence[Message]) -> None:
    """A model cannot answer a question about what it cannot see. Some clients send a tool's
    screenshot as a message of the user's, straight after the results."""
    said = [
        (i, each) for i, each in enumerate(messages) if each.role not in ("system", "developer")
    ]
    roles = [each.role for _, each in said[-2:]]
    if roles[-1:] != ["user"] or roles[0] == "tool":
        return
    i, question = said[-1]
    for part in question.content if isinstance(question.content, list) else ():
        if part.type not in ("text", "refusal"):
            param = f"messages[{i}].content"
            message = f"the last message has {_kind(part.type)}, and this server reads only text"
            raise ApiError(400, f"{message}; send the message without it", param)


def _kind(part_type: str) -> str:
    return _KINDS.get(part_type, f"a part of type {part_type[:80]!r}")


def _turn(message: Message, style: Style, place: str) -> Turn:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"{place}.content is missing", f"{place}.content")
    if isinstance(content, list):
        content = "\n".join(
            getattr(part, part.type)
            if part.type in ("text", "refusal")
            else f"[Left out here: {_kind(part.type)}. You can read only text.]"
            for part in content
        )
    content = content or message.refusal or ""
    reasoning = message.reasoning_content or message.reasoning
    if (thinking := style.thinking) and message.role == "assistant" and not reasoning:
        opening = thinking.opens + thinking.label
        thought, closes, rest = content.lstrip().partition(thinking.closes)
        if closes and thought.startswith(opening):  # as clients of other servers keep it
            reasoning, content = thought.removeprefix(opening).strip(), rest.lstrip()
    more: Turn = {"name": message.name, "reasoning_content": reasoning}
    if message.role == "assistant":
        calls = enumerate(message.tool_calls or ())
        more["tool_calls"] = [_call(call, style, f"{place}.tool_calls[{j}]") for j, call in calls]
    elif message.role == "tool":
        if message.tool_call_id is None:
            raise ApiError(400, f"{place}.tool_call_id is missing", f"{place}.tool_call_id")
        more["tool_call_id"] = _id(message.tool_call_id, style)
    turn = {"role": "system" if message.role == "developer" else message.role, "content": content}
    return turn | {key: value for key, value in more.items() if value}


def _call(call: ToolCall, style: Style, place: str) -> dict[str, Any]:
    arguments: Any = call.function.arguments or {}
    try:
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        param = f"{place}.function.arguments"
        raise ApiError(400, f"{param} must hold a JSON object", param)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _id(call.id or place, style), "type": "function", "function": function}


def _id(given: str, style: Style) -> str:
    if style.calls and style.calls.short_ids and not (len(given) == 9 and given.isalnum()):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _results_after_calls(turns: list[Turn]) -> Iterator[Turn]:
    """Most templates write no ids, so only its place tells which call a result answers."""
    starts = [i for i, turn in enumerate(turns) if not i or turn["role"] == "assistant"]
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=True):
        step, calls = turns[start:end], turns[start].get("tool_calls", [])
        results = _matched(calls, [turn for turn in step if turn["role"] == "tool"])
        arranged = step[:1] if calls else []
        for i, result in sorted(results.items()):
            name = calls[i]["function"]["name"]
            arranged.append(result | {"tool_call_id": calls[i]["id"], "name": name})
        placed = set(map(id, results.values()))
        for turn in step[bool(calls) :]:
            if turn["role"] != "tool":
                arranged.append(turn)
            elif id(turn) not in placed:
                tucked(arranged, aside("tool_result", turn["content"]))
        yield from arranged


def _matched(calls: list[dict[str, Any]], results: list[Turn]) -> dict[int, Turn]:
    """The result of each call that has one. Those with an unknown id answer what is left."""
    places: dict[str, list[int]] = {}
    for i, call in enumerate(calls):
        places.setdefault(call["id"], []).append(i)
    matched, strays = {}, []
    for result in results:
        if (free := places.get(result.get("tool_call_id", ""))) is None:
            strays.append(result)
        elif free:
            matched[free.pop(0)] = result
    unanswered = (i for i in range(len(calls)) if i not in matched)
    return matched | dict(zip(unanswered, strays, strict=False))

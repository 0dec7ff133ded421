"""The official client, and a real model."""

import json

import pytest

pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("llguidance")

from tests.cli.serving import serving

pytestmark = pytest.mark.hub
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": CITY}


def test_a_tools_round_trip_reuses_the_first_request():
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    fields = {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 32}
    with serving("ibm-granite/granite-4.0-350m", "--context", "1k") as served:
        *chunks, last = served.chat(
            messages, stream=True, stream_options={"include_usage": True}, **fields
        )
        (call,) = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        assert (call.function.name, chunks[-1].choices[0].finish_reason) == (
            "get_weather",
            "tool_calls",
        )
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [call.model_dump()]},
            {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'},
        ]
        reply = served.chat(messages, **fields)
    assert "17" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens >= last.usage.prompt_tokens

import json

import pytest

pytest.importorskip("pydantic")

from pydantic import ValidationError

from kvstream_torch._server.protocol import ChatRequest, TextRequest

WRONG = [None] * 500


def chat_with(**message):
    return {"messages": [{"role": "user", **message}]}


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (TextRequest, {"prompt": WRONG}),
        (TextRequest, {"prompt": [WRONG]}),
        (TextRequest, {"prompt": "a", "stop": WRONG}),
        (TextRequest, {"prompt": "a", "logit_bias": dict(enumerate(WRONG))}),
        (ChatRequest, {"messages": WRONG}),
        (ChatRequest, chat_with(content=WRONG)),
        (ChatRequest, chat_with(tool_calls=WRONG)),
        (ChatRequest, chat_with() | {"tools": WRONG}),
        (
            ChatRequest,
            chat_with()
            | {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": WRONG}}},
        ),
    ],
)
def test_every_list_stops_at_its_first_error(kind, body):
    with pytest.raises(ValidationError) as refusal:
        kind.model_validate_json(json.dumps(body))
    assert refusal.value.error_count() <= 4  # one for each type that a prompt may have

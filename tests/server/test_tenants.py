import json

import pytest

pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("llguidance")

from kvstream_torch._base.tenants import tenant_of, user_of
from tests.server.scripted import serving_qwen

SECRET = "My locker code is 739204. " * 4


def reused(served, key="one", path="/v1/chat/completions", **fields):
    body = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1} | fields
    usage = json.loads(served.raw(body, path, x_api_key=key)[1])["usage"]
    if path == "/v1/messages":
        return usage["cache_read_input_tokens"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_a_tenant_resumes_only_from_its_own_prompts_in_ram_and_after_a_restart(tmp_path):
    tenants = [{}, {"key": "two"}, {"key": "two", "user": "a"}, {"user": "b"}]
    tenants += [{name: "a"} for name in ("cache_salt", "user", "safety_identifier")]
    flags = ("--reuse-dir", tmp_path / "kept", "--api-key", "one", "--api-key", "two")
    with serving_qwen(tmp_path / "model", *flags) as served:
        assert [reused(served, **each) for each in tenants] == [0] * len(tenants)
        assert all(reused(served, **each) > len(SECRET) for each in tenants)
        assert reused(served, prompt_cache_key="a conversation") > len(SECRET)
        for user, known in (("a", True), ("c", False)):
            found = reused(served, path="/v1/messages", metadata={"user_id": user})
            assert found > len(SECRET) if known else found == 0
        statuses = [served.raw(None, "/metrics", "GET", x_api_key=k)[0] for k in ("one", "two", "")]
        assert statuses == [200, 403, 401] and served.worker.engine.library.heir == ""
    with serving_qwen(tmp_path / "model", *flags[:2], *flags[4:]) as served:
        assert reused(served, "two", user="b") == 0 and reused(served, "two") > len(SECRET)
        assert served.worker.engine.library.heir == tenant_of("two")


def test_only_a_request_that_names_nothing_is_the_common_tenant():
    assert tenant_of(None) == tenant_of(None, "", "", "") == ""
    assert len({tenant_of("a", "b"), tenant_of("ab"), tenant_of(None, "ab"), ""}) == 4


@pytest.mark.parametrize(
    "form",
    [
        '{"device_id":"%s","account_uuid":"","session_id":"%s"}',
        '{"device_id":"%s","session_id":"","cc_entrypoint":"%s"}',
        "user_%s_account__session_%s",
    ],
)
def test_claude_codes_conversations_are_one_user(form):
    first, second = (f"{digit * 8}-1111-4111-8111-111111111111" for digit in "ab")
    assert user_of(form % ("d1", first)) == user_of(form % ("d1", second))
    assert user_of(form % ("d1", first)) != user_of(form % ("d2", first))

"""Tenants: a request resumes only from the prompts that its own tenant has sent."""

import hashlib
import json
import re

# Claude Code's id of a user also tells of the conversation, in the fields of a JSON object or, in
# older releases, after all else.
_CONVERSATION = re.compile(r', ?"(\w*session_id|cc_\w+)": ?"[^"]*"|_session_[\da-f-]{36}$')


def tenant_of(
    key: str | None,
    cache_salt: str | None = None,
    user: str | None = None,
    safety_identifier: str | None = None,
) -> str:
    """`key` is the server's key that the request carried. The result is a digest, since a folder
    records it, and is empty for a request that names none of these."""
    names = [name or "" for name in (key, cache_salt, user, safety_identifier)]
    return hashlib.sha256(json.dumps(names).encode()).hexdigest() if any(names) else ""


def user_of(user_id: str | None) -> str | None:
    """The `user` that Anthropic's `metadata.user_id` names. One user's conversations share their
    system prompt and tools, which are the longest part of a first turn."""
    return user_id and _CONVERSATION.sub("", user_id)

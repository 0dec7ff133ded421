"""From messages to tokens. Only the template writes control tokens: a user's text stays text."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from .decoder import special_tokens

Message = dict[str, Any]

_UNSETTLED = 2  # a document's last tokens can merge with whatever follows it
_SANITIZE = "sanitize_control_tokens"


class Template:
    """With `raw`, the first message is the whole prompt, and may spell control tokens.
    `prelude` is Jinja that runs before the model's chat template."""

    def __init__(self, tokenizer: Any, raw: bool = False, prelude: str = "") -> None:
        self.tokenizer, self.raw, self.prelude = tokenizer, raw, prelude
        self._parameters = inspect.signature(tokenizer.apply_chat_template).parameters

    def tokens(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A last message from the assistant is left open, to be continued."""
        if self.raw:
            return text_tokens(self.tokenizer, messages[0]["content"])
        open_field = continued_field(last := messages[-1])
        if last["role"] == "assistant" and not (open_field or last.get("tool_calls")):
            messages = messages[:-1] or messages
        return self._apply(messages, tools, variables or {}, open_field)

    def text(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> str:
        """A finished conversation, as the template writes it."""
        return str(self._render(messages, tools, tokenize=False))

    def document_end(self, document: str, content: str) -> int:
        """How many tokens of a user's message, which begins with `document`, would be the same
        under any other question."""
        tokens = self.tokens([{"role": "user", "content": content}])
        alone = [{"role": "user", "content": document.rstrip()}]
        try:
            head = self.tokens(alone) if self.raw else self._apply(alone, (), {}, "content")
        except ValueError:  # the template rewrote it
            return len(tokens) - 1
        return shared_prefix(head[:-_UNSETTLED], tokens[:-1])

    @cached_property
    def control_tokens(self) -> dict[int, str]:
        """The special tokens, and the other added ones that the template writes."""
        added, source = getattr(self.tokenizer, "added_tokens_decoder", {}), self.source
        written = {i: token.content for i, token in added.items() if token.content in source}
        return special_tokens(self.tokenizer) | {i: t for i, t in written.items() if t.strip()}

    @property
    def source(self) -> str:
        templates = self.tokenizer.chat_template or ""
        return "\n".join(templates.values()) if isinstance(templates, dict) else str(templates)

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        variables: Mapping[str, Any],
        open_field: str | None,
    ) -> list[int]:
        reserved = {*self._parameters, "self", "messages", "conversations"} - {"documents"}
        if taken := sorted(reserved & variables.keys()):
            raise ValueError(f"the template's variables may not set {', '.join(taken)}")
        encoding = self._render(
            messages,
            tools,
            add_generation_prompt=not open_field,
            continue_final_message=open_field or False,
            return_dict=True,
            **{**variables, **self._keep_text([messages, tools, variables])},
        )
        return list(encoding["input_ids"])

    def _render(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], /, **arguments: Any
    ) -> Any:
        given = list(tools) or None
        try:
            if self.prelude:
                source = self.tokenizer.get_chat_template(tools=given)
                arguments["chat_template"] = self.prelude + source
            return self.tokenizer.apply_chat_template(list(messages), tools=given, **arguments)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            cause = str(error).partition("Final message to continue")[0][:500]
            raise ValueError(f"the model's chat template refuses the messages: {cause}") from None

    def _keep_text(self, given: Any) -> dict[str, bool]:
        """The argument with which transformers protects values. It does not protect keys."""
        if spelled := self._spelled_in(_strings(given, values=False)):
            raise ValueError(f"a key spells the control token {spelled}; rename it")
        if _SANITIZE in self._parameters:
            return {_SANITIZE: True}
        if spelled := self._spelled_in(_strings(given, values=True)):
            warnings.warn(
                f"the text spells {spelled}, which this transformers reads as a control token; "
                "upgrade transformers to keep it as text",
                stacklevel=2,
            )
        return {}

    def _spelled_in(self, strings: Iterator[str]) -> str | None:
        text = "\0".join(set(strings))
        return next((token for token in self.control_tokens.values() if token in text), None)


def continued_field(last: Message) -> str | None:
    """The field of a conversation's last message that the answer continues, if any."""
    if last["role"] != "assistant" or last.get("tool_calls"):
        return None
    return next(filter(last.get, ("content", "reasoning_content")), None)


def text_tokens(tokenizer: Any, text: str) -> list[int]:
    """A text that begins with the BOS token gets no second one."""
    tokens, bos = list(tokenizer.encode(text)), tokenizer.bos_token
    if bos and text.startswith(bos) and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        del tokens[0]
    return tokens


def shared_prefix(a: list[int], b: list[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _strings(given: Any, values: bool) -> Iterator[str]:
    """The keys in nested lists and dicts, or else the values."""
    if isinstance(given, Mapping):
        yield from () if values else given
        given = list(given.values())
    if isinstance(given, list | tuple):
        for item in given:
            yield from _strings(item, values)
    elif values and isinstance(given, str):
        yield given

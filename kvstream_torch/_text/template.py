"""From messages to tokens."""

from typing import Any

from jinja2 import TemplateError

Message = dict[str, Any]

_UNSETTLED = 2  # a document's last tokens can merge with whatever follows it


class Template:
    def __init__(self, tokenizer: Any, raw: bool) -> None:
        self.tokenizer, self.raw = tokenizer, raw

    def tokens(self, messages: list[Message]) -> list[int]:
        return self._encode(self._render(messages))

    def document_end(self, document: str, content: str) -> int:
        """How many tokens of a user's message, which begins with `document`, would be the same
        under any other question."""
        text = self._render([{"role": "user", "content": content}])
        document = document.strip()
        tokens, start = self._encode(text), text.rfind(content.strip())
        if start < 0:  # the template rewrote it
            return len(tokens) - 1
        head = self._encode(text[: start + len(document)])
        return shared_prefix(head[:-_UNSETTLED], tokens[:-1])

    def _render(self, messages: list[Message]) -> str:
        if self.raw:
            return messages[0]["content"]
        render = self.tokenizer.apply_chat_template
        try:
            return str(render(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from None

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=self.raw))


def shared_prefix(a: list[int], b: list[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )

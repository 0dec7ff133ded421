"""From a request to an order: its prompts' tokens, and all else that its answers need."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from .._run.sampling import Sampling
from .._text.answer import Ends
from .._text.decoder import Decoder
from .._text.template import Template, continued_field, text_tokens
from .chat.history import conversation, reasoning_in_content, tool_description
from .chat.reader import Reader
from .chat.rules import ReplyRules, content_schema
from .chat.style import Style
from .errors import ApiError, blaming
from .grammar import Lark, Matcher, read_vocabulary
from .length import TooLongError, may_be_huge, refuse_if_huge
from .protocol import MAX_CHOICES, ChatRequest, Request, TextRequest

_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions; a chat's is the rest of the context
_ENDING_TOKENS = 16  # of a prompt, in which to look for a marker
_MAX_ECHOED = 2**22  # each takes about 200 bytes until the reply is sent
_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "logit_bias"}
_SAMPLING |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}


class OrderedPrompt(NamedTuple):
    tokens: list[int]
    most: int  # new tokens
    text: str = ""  # a completion's, if it is echoed or its answer has logprobs
    offsets: Sequence[int] = ()  # where each token begins in `text`


@dataclass
class Order:
    request: Request
    prompts: list[OrderedPrompt]
    sampling: Sampling
    ends: Ends
    vocabulary: LLTokenizer | None = None  # for logprobs
    matcher: Matcher | None = None
    continues: bool = True  # the answer goes on from the prompt's text
    echo: bool = False
    reader: Callable[..., Reader] | None = None  # a chat's, given where to emit
    marks: Collection[int] = ()  # the tokens that the reader must see
    tenant: str = ""


class Orders:
    """Checks requests against one model. It does the slow work, so call it on a spare thread."""

    def __init__(self, model: Any, tokenizer: Any, name: str, context: int) -> None:
        self.tokenizer, self.name, self.context = tokenizer, name, context
        self.generation_config = model.generation_config
        self.token_count = model.get_input_embeddings().num_embeddings
        self.style = Style.of(tokenizer)

    def make(self, request: Request, tenant: str = "") -> Order:
        self._check_ids("logit_bias", list(request.logit_bias or ()))
        if isinstance(request, ChatRequest):
            order = self._for_chat(request)
        else:
            assert isinstance(request, TextRequest)
            order = self._for_text(request)
        if request.alternatives is not None:
            with blaming("logprobs"):
                order.vocabulary = self._vocabulary
        order.tenant = tenant
        return order

    def count(self, request: ChatRequest) -> int:
        """The tokens in its prompt. Far past the context it is an estimate."""
        try:
            return len(self._chat_tokens(request)[0])
        except TooLongError as error:
            return error.tokens

    def _for_chat(self, request: ChatRequest) -> Order:
        rules = ReplyRules.of(request)
        tokens, continued = self._chat_tokens(request)
        order = self._order(request, [self._prompt(tokens, "messages", request, self.context)])
        style = self.style if request.tools else self.style.without_tools()
        ending = "".join(map(Decoder(self.tokenizer).step, tokens[-_ENDING_TOKENS:])).rstrip()
        opening = style.opening("reasoning_content")
        begun = continued or ("reasoning_content" if opening and ending.endswith(opening) else None)
        if rules.need_grammar:
            if continued == "content" and (rules.content or rules.must_call):
                message = "an assistant's message cannot be continued under a schema or a forced "
                raise ApiError(400, f"{message}tool; leave out one of the two", "messages")
            with blaming("tools" if rules.allowed else "response_format"):
                grammar = rules.grammar(style, begun, self._may_think(ending))
                order.matcher = Matcher.compile(self._vocabulary, grammar)
        order.continues, order.marks = bool(continued), set(style.marks.values())
        order.ends = order.ends.joined(Ends(self._turn_ends))
        order.reader = partial(
            Reader,
            self.tokenizer,
            style,
            rules.offered,
            begun=begun,
            continues=order.continues,
            most_calls=None if rules.several else 1,
        )
        return order

    def _chat_tokens(self, request: ChatRequest) -> tuple[list[int], str | None]:
        """Also returns the field of the last message that the answer continues."""
        if not self.tokenizer.chat_template:
            message = f"{self.name} has no chat template; use /v1/completions"
            raise ApiError(400, message, "messages")
        calls = self.style.calls
        called = any(each.tool_calls or each.role == "tool" for each in request.messages)
        if (request.tools or called) and not calls:
            raise ApiError(
                400,
                f"the chat template of {self.name} writes tool calls in no convention that this "
                "server knows; leave out tools, or serve a Granite, Qwen, Llama 3, Mistral, "
                "Gemma 4 or gpt-oss model",
                "tools" if request.tools else "messages",
                "unsupported_parameter",
            )
        messages, variables = conversation(request.messages, calls), {}
        if effort := request.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        template = Template(self.tokenizer, prelude=calls.prelude if calls and called else "")
        thinking = self.style.thinking
        if thinking and thinking.in_content and re.search(r"""\[['"]thinking""", template.source):
            messages[:-1] = map(reasoning_in_content, messages[:-1])
        tools = list(map(tool_description, request.tools or ()))
        with blaming("messages"):
            if may_be_huge(str([messages, tools]), self.context):  # the template may drop much
                text = template.text(messages, tools)
                refuse_if_huge(self.tokenizer, text, self.context, "messages")
            tokens = template.tokens(
                messages, tools, variables | (request.chat_template_kwargs or {})
            )
        return tokens, continued_field(messages[-1])

    def _may_think(self, ending: str) -> bool:
        """Some vocabularies have the markers, though the model was not trained to use them."""
        thinking, source = self.style.thinking, Template(self.tokenizer).source
        return bool(thinking and thinking.closes in source and not ending.endswith(thinking.closes))

    def _for_text(self, request: TextRequest) -> Order:
        if len(request.prompts) * (request.n or 1) > MAX_CHOICES:
            message = f"a request may have {MAX_CHOICES} choices, prompts times n; split it"
            raise ApiError(400, message, "prompt")
        order = self._order(request, [self._text_prompt(each, request) for each in request.prompts])
        order.echo = bool(request.echo)
        echoed = sum(len(each.tokens) for each in order.prompts) * (request.n or 1) * order.echo
        if echoed * (1 + (request.alternatives or 0)) > _MAX_ECHOED:
            message = f"a reply may echo {_MAX_ECHOED} tokens, counting each choice and alternative"
            raise ApiError(400, f"{message}; lower n or logprobs, or split the request", "echo")
        if schema := content_schema(request.response_format):
            lark = Lark({})
            with blaming("response_format"):
                grammar = lark.grammar(f'" "? {lark.json(schema)}')
                order.matcher = Matcher.compile(self._vocabulary, grammar)
        return order

    def _text_prompt(self, given: str | list[int], request: TextRequest) -> OrderedPrompt:
        if isinstance(given, str):
            refuse_if_huge(self.tokenizer, given, self.context, "prompt")
        tokens = text_tokens(self.tokenizer, given) if isinstance(given, str) else given
        prompt = self._prompt(tokens, "prompt", request, _TEXT_TOKENS)
        if not request.echo and request.alternatives is None:
            return prompt
        bos = self.tokenizer.bos_token or ""
        added = isinstance(given, str) and not given.startswith(bos)
        skipped = int(added and tokens[0] == self.tokenizer.bos_token_id)
        decoder, pieces, offsets = Decoder(self.tokenizer), [], [0] * (skipped + 1)
        for token in tokens[skipped:]:
            pieces.append(decoder.step(token))
            offsets.append(offsets[-1] + len(pieces[-1]))
        text = given if isinstance(given, str) else "".join(pieces) + decoder.flush()
        return prompt._replace(text=text, offsets=offsets[:-1])

    def _prompt(
        self, tokens: list[int], param: str, request: Request, default: int
    ) -> OrderedPrompt:
        limits = request.max_completion_tokens, request.max_tokens, default
        wanted = next(limit for limit in limits if limit is not None)
        if not tokens:
            raise ApiError(400, f"{param} is empty; give it some text", param)
        if len(tokens) + min(wanted, 1) > self.context:
            raise TooLongError(len(tokens), self.context, param)
        self._check_ids(param, tokens)
        return OrderedPrompt(tokens, min(wanted, self.context - len(tokens)))

    def _order(self, request: Request, prompts: list[OrderedPrompt]) -> Order:
        sampling = Sampling.of(self.generation_config, **request.model_dump(include=_SAMPLING))
        ends = Ends.of(self.tokenizer, self.generation_config)
        return Order(request, prompts, sampling, ends.joined(Ends(strings=tuple(request.stops))))

    def _check_ids(self, param: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.token_count:
            raise ApiError(400, f"{param} has a token outside 0 to {self.token_count - 1}", param)

    @cached_property
    def _turn_ends(self) -> frozenset[int]:
        added, calls = self.tokenizer.get_added_vocab(), self.style.calls
        return frozenset(added[end] for end in (calls.ends if calls else ()) if end in added)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        ends = Ends.of(self.tokenizer, self.generation_config)
        added = self.tokenizer.get_added_vocab()
        tokens = ends.tokens | self._turn_ends | {added[e] for e in ends.strings if e in added}
        return read_vocabulary(self.tokenizer, tokens, self.style.marks.values())

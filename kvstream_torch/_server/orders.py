"""From a request to an order: its prompts' tokens, and all else that its answers need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from .._run.sampling import Sampling
from .._text.answer import Ends
from .._text.decoder import Decoder
from .._text.template import text_tokens
from .chat.chats import Chats
from .chat.reader import Reader
from .chat.rules import ReplyRules, content_schema
from .errors import ApiError, blaming
from .grammar import Lark, Matcher, enforceable, read_vocabulary
from .length import TooLongError, refuse_if_huge
from .protocol import MAX_CHOICES, ChatRequest, Request, TextRequest

_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions; a chat's is the rest of the context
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
    marks: Mapping[int, str] | None = None  # the tokens that the reader must see
    tenant: str = ""


class Orders:
    """Checks requests against one model. It does the slow work, so call it on a spare thread."""

    def __init__(self, model: Any, tokenizer: Any, name: str, context: int) -> None:
        self.tokenizer, self.name, self.context = tokenizer, name, context
        self.generation_config = model.generation_config
        self.token_count = model.get_input_embeddings().num_embeddings
        self.chats = Chats(tokenizer, name, context)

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
            return len(self.chats.prompt(request).tokens)
        except TooLongError as error:
            return error.tokens

    def _for_chat(self, request: ChatRequest) -> Order:
        rules, prompt = ReplyRules.of(request), self.chats.prompt(request)
        ordered = self._prompt(prompt.tokens, "messages", request, self.context)
        order = self._order(request, [ordered], Ends(self.chats.turn_ends))
        order.continues = bool(prompt.continued)
        with blaming("tools" if rules.allowed else "response_format"):
            order.reader, order.marks, grammar = self.chats.answering(request, rules, prompt)
            order.matcher = Matcher.compile(self._vocabulary, grammar) if grammar else None
        return order

    def _for_text(self, request: TextRequest) -> Order:
        if len(request.prompts) * (request.n or 1) > MAX_CHOICES:
            message = f"a request may have {MAX_CHOICES} choices, prompts times n; split it"
            raise ApiError(400, message, "prompt")
        prompts = [self._text_prompt(each, request) for each in request.prompts]
        order = self._order(request, prompts, Ends(strings=tuple(request.stops)))
        order.echo = bool(request.echo)
        echoed = sum(len(each.tokens) for each in order.prompts) * (request.n or 1) * order.echo
        if echoed * (1 + (request.alternatives or 0)) > _MAX_ECHOED:
            message = f"a reply may echo {_MAX_ECHOED} tokens, counting each choice and alternative"
            raise ApiError(400, f"{message}; lower n or logprobs, or split the request", "echo")
        if schema := content_schema(request.response_format):
            lark = Lark({})
            with blaming("response_format"):
                grammar = lark.grammar(f'" "? {lark.json(enforceable(schema))}')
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
        text = given if isinstance(given, str) else "".join(pieces) + decoder.rest()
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

    def _order(self, request: Request, prompts: list[OrderedPrompt], more: Ends) -> Order:
        sampling = Sampling.of(self.generation_config, **request.model_dump(include=_SAMPLING))
        ends = Ends.of(self.tokenizer, self.generation_config)
        return Order(request, prompts, sampling, ends.joined(more))

    def _check_ids(self, param: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.token_count:
            raise ApiError(400, f"{param} has a token outside 0 to {self.token_count - 1}", param)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        ends = Ends.of(self.tokenizer, self.generation_config)
        added = self.tokenizer.get_added_vocab()
        tokens = ends.tokens | self.chats.turn_ends | {added[e] for e in ends.strings if e in added}
        return read_vocabulary(self.tokenizer, tokens, self.chats.style.marks.values())

"""One run of `kvstream generate`: all that can be refused, then the document, then each turn."""

import argparse
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict

import torch

from .._base.options import Options
from .._hf.cache import StreamingCache
from .._hf.feeding import default_chunk
from .._hf.saved import save_cache
from .._run.libraries import open_library
from .._run.linears import speed_up_linears
from .._text.answer import Answer
from .._text.template import Message, Template
from .._traces.dump import dump_kv_select
from .conversation import Conversation, stopped_by_ctrl_c
from .flags.common import cache_options
from .flags.running import reuse_options
from .models import Checkpoint
from .output import note, printable
from .prompts import Prompt, example_prompt
from .report import Turn, report
from .resuming import SavedDocument, check_reuse_dir

_ANY_QUESTION = "?"  # stands for the first one, while a chat's document is read
_DENSE_CHUNK = 1024  # on any device, since a dense prefill's bits depend on it


class Session:
    def __init__(self, args: argparse.Namespace, options: Options) -> None:
        self.args, self.saved = args, None
        if args.load_cache:
            self.saved = SavedDocument.open(args.load_cache, cache_options(args))
        self.options = self.saved.options if self.saved else options
        self.checkpoint = Checkpoint(args.model, args.device, args.dtype)
        if args.context:
            self.checkpoint.allow(args.context)
        self.template = self._template()
        dense = self.options.prefill == "dense"
        default = _DENSE_CHUNK if dense else default_chunk(self.checkpoint.device)
        self.chunk: int = args.prefill_chunk or default

    def run(self, document: str | None, question: str | None, turns: Iterator[str]) -> None:
        args = self.args
        if (
            args.chat
            and document is None
            and question is None
            and not (question := next(turns, ""))
        ):
            return
        prompt = self._opening(document, question)
        waits = args.chat and question is None
        ahead = prompt._replace(question=_ANY_QUESTION) if waits else prompt
        tokens = self.template.tokens([ahead.message])
        length = len(tokens) + self._room_to_answer(tokens)
        if self.saved:
            self.saved.check(tokens)
        needs = self.checkpoint.check_fits(
            self.options, length, chunk=self.chunk, reuse=reuse_options(args)
        )
        check_reuse_dir(args.reuse_dir)

        model = self.checkpoint.load()
        self.checkpoint.warm_up(self.options, self.checkpoint.context if args.chat else length)
        speed_up_linears(model, (needs.ram_limit or math.inf) - needs.ram_bytes)
        began = time.perf_counter()
        with ExitStack() as stack:
            conversation = self._open(model, stack)
            reused = self._read_document(conversation, ahead, tokens, waits)
            if waits:
                if (question := next(turns, None)) is None:
                    return
                prompt, began, reused = (
                    prompt._replace(question=question),
                    time.perf_counter(),
                    None,
                )
            messages = [prompt.message]
            while True:
                text = self._turn(conversation, messages, began, reused)
                if (question := next(turns, None)) is None:
                    return
                messages += [{"role": "assistant", "content": text}, Prompt(question).message]
                began, reused = time.perf_counter(), None

    def _template(self) -> Template:
        args, tokenizer = self.args, self.checkpoint.tokenizer()
        if not tokenizer.chat_template and not args.raw:
            if args.chat:
                raise ValueError(f"{args.model} has no chat template; choose an instruct model")
            note(f"note: {args.model} has no chat template, so the prompt goes in as it is")
        return Template(tokenizer, raw=args.raw or not tokenizer.chat_template)

    def _opening(self, document: str | None, question: str | None) -> Prompt:
        """With no document of its own, a prompt that does not repeat the saved one follows it."""
        if document is not None:
            return Prompt(document, question or "")
        alone, saved = example_prompt() if question is None else Prompt(question), self.saved
        if saved and saved.text and not saved.begins(self.template.tokens([alone.message])):
            return Prompt(saved.text, question or "")
        return alone

    def _open(self, model: torch.nn.Module, stack: ExitStack) -> Conversation:
        args, options = self.args, asdict(self.options)
        if self.saved:
            cache = StreamingCache.load(self.saved.path, model, **options)
        else:
            cache = StreamingCache(model, **options)
        if args.dump_kv_select:
            stack.enter_context(dump_kv_select(cache, args.dump_kv_select))
        reuse = reuse_options(args)
        library = open_library(cache.contents, **reuse) if reuse else None
        return Conversation(model, cache, library, self.chunk, args.seed)

    def _read_document(
        self, conversation: Conversation, prompt: Prompt, tokens: list[int], waits: bool
    ) -> int | None:
        """Returns how many tokens did not have to be read, if it reads. A chunk ends with the
        document whether or not it is saved, so that saving and resuming change no bit."""
        path, traits = self.args.save_cache, conversation.cache.contents.traits
        wanted = path or waits or self.saved
        if not wanted and (conversation.library or traits.why_not_in_chunks):
            return None
        reused = conversation.read(tokens, self.template.document_end(prompt.document, prompt.text))
        if path:
            save_cache(conversation.cache, path, document=prompt.document)
        return None if conversation.library and not (path or waits) else reused

    def _turn(
        self, conversation: Conversation, messages: list[Message], began: float, reused: int | None
    ) -> str:
        args, cache, tokens = self.args, conversation.cache, self.template.tokens(messages)
        most = self._room_to_answer(tokens)
        if most < args.max_new_tokens:
            note(f"note: the model's context leaves room for only {most} new tokens")
        answer, held = Answer(self.template.tokenizer, None if args.json else _print), 0
        with stopped_by_ctrl_c(answer, cache) if args.chat else nullcontext():
            held = conversation.answer(answer, tokens, most, args.temperature)
        if not args.json:
            print(flush=True)
        turn = Turn(answer, len(tokens), held if reused is None else reused, began)
        report(self.checkpoint, cache, turn, args.json)
        return answer.text

    def _room_to_answer(self, tokens: list[int]) -> int:
        name, context = self.checkpoint.name, self.checkpoint.context
        if not tokens:
            raise ValueError("the prompt is empty once it is tokenised; give it some more text")
        if len(tokens) >= context:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and the context of {name} is {context}; "
                "shorten the prompt, raise --context, or choose a model with a longer context"
            )
        return int(min(context - len(tokens), self.args.max_new_tokens))


def _print(text: str) -> None:
    print(printable(text), end="", flush=True)

"""One run of `kvstream generate`: all that can be refused, then the document, then each turn."""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict

import torch

from .._base.options import Options
from .._hf.cache import StreamingCache
from .._hf.saved import save_cache
from .._memory.cost import Job
from .._run.linears import speed_up_linears
from .._run.opening import open_engine
from .._text.answer import Answer
from .._text.template import Message, Template
from .._traces.dump import dump_kv_select
from .conversation import Conversation, stopped_by_ctrl_c
from .flags.common import cache_options
from .flags.running import given_sizes, reuse_options
from .models import Checkpoint
from .output import note, printable
from .prompts import Prompt, example_prompt
from .report import Turn, report
from .resuming import SavedDocument, check_reuse_dir

_ANY_QUESTION = "?"  # stands for the first one, while a chat's document is read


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
        job = self._job(length)
        check_reuse_dir(args.reuse_dir)

        model = self.checkpoint.load()
        self.checkpoint.warm_up(job.options, job.sizes.context)
        speed_up_linears(model, job.cost.weight_copy)
        note(job.summary)
        began = time.perf_counter()
        with ExitStack() as stack:
            conversation = self._open(model, job, stack)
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

    def _job(self, length: int) -> Job:
        """Refuses now what the cache would refuse, and what the memory would not hold. A chat gets
        the longest context that fits."""
        args, checkpoint = self.args, self.checkpoint
        sizes = given_sizes(args) | {"drafts": args.drafts}
        sizes |= {} if reuse_options(args) else {"reuse_ram": 0}
        job = checkpoint.choose(self.options, **sizes | {"context": length})
        if args.chat:
            job = checkpoint.choose(self.options, **sizes)
            checkpoint.context = min(checkpoint.context, job.sizes.context)
        return job

    def _open(self, model: torch.nn.Module, job: Job, stack: ExitStack) -> Conversation:
        args, loaded = self.args, None
        if self.saved:
            loaded = StreamingCache.load(self.saved.path, model, **asdict(job.options))
        folder = {"reuse_dir": args.reuse_dir, "reuse_disk": args.reuse_disk}
        opened = open_engine(model, job, **folder, drafts=args.drafts, lingers=True)
        stack.callback(opened.close)
        if args.dump_kv_select:
            stack.enter_context(dump_kv_select(opened.engine.rows.source, args.dump_kv_select))
        return Conversation(opened.engine, args.seed, loaded)

    def _read_document(
        self, conversation: Conversation, prompt: Prompt, tokens: list[int], waits: bool
    ) -> int | None:
        """Returns how many tokens did not have to be read, if it reads. A chunk ends with the
        document whether or not it is saved, so that saving and resuming change no bit."""
        path, anatomy = self.args.save_cache, conversation.engine.anatomy
        keeps = conversation.engine.library.keeps
        if not (path or waits or self.saved) and (keeps or anatomy.traits.why_not_in_chunks):
            return None
        cache = StreamingCache(anatomy.model, **asdict(anatomy.options)) if path else None
        end = self.template.document_end(prompt.document, prompt.text)
        reused = conversation.read(tokens, end, cache)
        if cache is not None:
            save_cache(cache, path, document=prompt.document)
        return None if keeps and not (path or waits) else reused

    def _turn(
        self, conversation: Conversation, messages: list[Message], began: float, reused: int | None
    ) -> str:
        args, tokens = self.args, self.template.tokens(messages)
        most = self._room_to_answer(tokens)
        if most < args.max_new_tokens:
            note(f"note: the model's context leaves room for only {most} new tokens")
        answer, held = Answer(self.template.tokenizer, None if args.json else _print), 0
        with stopped_by_ctrl_c(answer) if args.chat else nullcontext():
            held = conversation.answer(answer, tokens, most, args.temperature)
        if not args.json:
            print(flush=True)
        reused = held if reused is None else reused
        turn = Turn(answer, len(tokens), reused, began, len(conversation.tokens))
        report(args, self.checkpoint, conversation.engine, turn)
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

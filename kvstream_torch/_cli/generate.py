"""kvstream generate"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.files import check_writable
from .._base.options import Options
from .._traces.sidecar import sidecar_path
from .flags.common import cache_options
from .output import note
from .prompts import Message, Prompt, Template, first_prompt

if TYPE_CHECKING:
    from .._hf.cache import StreamingCache
    from .models import Checkpoint


def run(args: argparse.Namespace) -> None:
    options = Options.parse(**cache_options(args))
    _check_flags(args)
    prompt = first_prompt(args)

    # These take seconds to import, which a mistyped flag should not have to wait for.
    import torch

    from .._traces.dump import dump_kv_select
    from .conversation import Conversation
    from .models import Checkpoint
    from .report import report

    checkpoint = Checkpoint(args.model, args.device, args.dtype)
    template = _template(checkpoint.tokenizer(), args)
    prompts = _prompts(prompt, args.chat)
    if (prompt := next(prompts, None)) is None:
        return
    messages: list[Message] = [{"role": "user", "content": prompt.text}]
    tokens = template.tokens(messages)
    most = _room_to_answer(checkpoint, len(tokens), args.max_new_tokens)
    if args.load_cache:
        options = _check_saved(args, tokens)
    checkpoint.check_fits(options, len(tokens) + most)

    model = checkpoint.load()
    cache = _open_cache(model, args)
    conversation = Conversation(model, template.tokenizer, cache, args)
    torch.manual_seed(args.seed)
    with dump_kv_select(cache, args.dump_kv_select) if args.dump_kv_select else nullcontext():
        conversation.read(tokens, template.document_end(prompt), args.save_cache)
        while True:
            answer = conversation.answer(tokens, most)
            report(checkpoint, cache, len(tokens), answer, args.json)
            if (prompt := next(prompts, None)) is None:
                return
            messages.append({"role": "assistant", "content": answer.text})
            messages.append({"role": "user", "content": prompt.text})
            tokens = template.tokens(messages)
            most = _room_to_answer(checkpoint, len(tokens), args.max_new_tokens)
            conversation.read(tokens, 0, None)


def _check_flags(args: argparse.Namespace) -> None:
    if args.chat and args.raw:
        raise ValueError("--chat needs the chat template; leave out --raw")
    if args.chat and args.prompt_file == "-":
        raise ValueError("--chat reads its turns from standard input; name a --prompt-file")
    if args.load_cache is not None and not Path(args.load_cache).is_file():
        raise ValueError(f"there is no saved cache at {args.load_cache}; make it with --save-cache")
    trace = [] if args.dump_kv_select is None else [args.dump_kv_select]
    trace += map(sidecar_path, trace[:])
    saved = [] if args.save_cache is None else [args.save_cache]
    for paths, others in ((trace, [*saved, args.load_cache]), (saved, [])):
        taken = [Path(other).resolve() for other in (*others, args.prompt_file) if other]
        for path in paths:
            check_writable(path)
            if Path(path).resolve() in taken:
                raise ValueError(f"cannot write {path}: another flag names it; choose another path")


def _template(tokenizer: Any, args: argparse.Namespace) -> Template:
    if not tokenizer.chat_template and not args.raw:
        if args.chat:
            raise ValueError(f"{args.model} has no chat template; choose an instruct model")
        note(f"note: {args.model} has no chat template, so the prompt goes in as it is")
    return Template(tokenizer, raw=args.raw or not tokenizer.chat_template)


def _prompts(first: Prompt | None, chat: bool) -> Iterator[Prompt]:
    if first:
        yield first
    while chat:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if text := line.lstrip("\ufeff").strip().encode(errors="replace").decode():
            yield Prompt(text)


def _room_to_answer(checkpoint: "Checkpoint", prompt_tokens: int, wanted: int) -> int:
    room = checkpoint.context - prompt_tokens
    if not prompt_tokens:
        raise ValueError("the prompt is empty once it is tokenised; give it some more text")
    if room < 1:
        raise ValueError(
            f"the prompt has {prompt_tokens} tokens, and the context of {checkpoint.name} is "
            f"{checkpoint.context}; shorten the prompt, or choose a model with a longer context"
        )
    if room < wanted:
        note(f"note: the model's context leaves room for only {room} new tokens")
    return min(room, wanted)


def _check_saved(args: argparse.Namespace, tokens: list[int]) -> Options:
    """The options under which the saved cache will run."""
    from .._hf.saved import merged_options
    from .._saving.archive import open_archive

    with open_archive(args.load_cache, verify=False) as archive:  # loading reads it all anyway
        saved = archive.description["tokens"]
        if saved is None or len(saved) != archive.description["length"]:
            raise ValueError(
                f"{args.load_cache} does not record its tokens, so it cannot be matched to the "
                "prompt; make it with --save-cache"
            )
        if saved != tokens[:-1][: len(saved)]:
            raise ValueError(
                f"the {len(saved)} tokens in {args.load_cache} are not a prefix of the prompt; "
                "use the model, document and --raw setting that saved it, or save it again"
            )
        return Options(**merged_options(archive, cache_options(args)))


def _open_cache(model: Any, args: argparse.Namespace) -> "StreamingCache":
    from .._hf.cache import StreamingCache

    if args.load_cache:
        return StreamingCache.load(args.load_cache, model, **cache_options(args))
    return StreamingCache(model, **cache_options(args))

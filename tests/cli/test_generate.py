import json
import os

import pytest
import torch
import transformers

from kvstream_torch import replay
from kvstream_torch._base import ram as _ram
from kvstream_torch._cli.models import Checkpoint
from kvstream_torch._cli.output import printable
from tests.cli.running import error_of, json_of, kvstream
from tests.helpers import output_of, python

SMALL = ("--kv-budget", 256, "--kv-resident", 256)


@pytest.fixture
def command(folder):
    return (
        "generate",
        "--model",
        folder,
        "--device",
        "cpu",
        "--dtype",
        "FP32",
        "--max-new-tokens",
        12,
    )


def test_the_answer_is_the_models_own_under_its_chat_template(command, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for flags, text in (((), "<user>Hello\n<assistant>"), (("--raw",), "Hello")):
        result = json_of(*command, "--prompt", "Hello", *flags)
        ids = tokenizer(text, return_tensors="pt").input_ids
        expected = model.generate(ids, max_new_tokens=12, do_sample=False)[0, len(text) :]
        assert (result["prompt_tokens"], result["token_ids"]) == (len(text), expected.tolist())


def test_pool_and_policy_change_only_the_misses_and_the_trace_has_them(command, document, tmp_path):
    command += ("--prompt-file", document, "--kv-budget", 256, "--kv-stickiness", 1)
    ample = json_of(*command, "--kv-resident", "32K")
    flags = ("--kv-resident", 250, "--kv-evict", "LRFU", "--dump-kv-select", tmp_path / "trace")
    small = json_of(*command, *flags)
    assert small["token_ids"] == ample["token_ids"]
    assert small["stats"]["misses"] > ample["stats"]["misses"]
    assert replay(tmp_path / "trace")["policies"]["lrfu"]["misses"] == small["stats"]["misses"]


def test_the_report_says_what_was_exercised(command, document):
    command += ("--prompt-file", document)
    ample, small = kvstream(*command).err, kvstream(*command, *SMALL, "--kv-stickiness", 1).err
    for words in ("hit rate", "MiB read from RAM", "overflows", "dense cache", "tokens/s"):
        assert words in ample
    assert "everything fitted" in ample and "approximate" not in ample
    assert "everything fitted" not in small and "approximate" in small
    assert "raise --kv-budget" in small


def test_sampling_follows_the_seed(command):
    command += ("--prompt", "Hello", "--temperature", 1)
    first, again, other = (json_of(*command, "--seed", seed)["token_ids"] for seed in (1, 1, 2))
    assert first == again != other


def test_a_saved_document_serves_any_question(command, document, tmp_path):
    asking = (*command, *SMALL, "--prompt-file", document, "--prompt")
    saving = json_of(*asking, "Why?", "--kv", "q4", "--save-cache", tmp_path / "cache")
    for question in ("Why?", "And what else does the menu list?"):
        resumed = json_of(*asking, question, "--load-cache", tmp_path / "cache")
        assert resumed["token_ids"] == json_of(*asking, question, "--kv", "q4")["token_ids"]
        assert (resumed["token_ids"] == saving["token_ids"]) == (question == "Why?")
    assert "prefix" in error_of(*command, "--prompt", "Hi", "--load-cache", tmp_path / "cache")


def test_a_chat_remembers_its_earlier_turns(command, document):
    flags = ("--chat", "--json", "--prompt-file", document, *SMALL)
    result = kvstream(*command, *flags, stdin=b"Second turn\n\nThird turn\n")
    turns = [json.loads(line) for line in result.out.splitlines()]
    assert len(turns) == 3
    assert turns[0]["token_ids"] == json_of(*command, *flags[2:])["token_ids"]
    assert turns[0]["prompt_tokens"] < turns[1]["prompt_tokens"] < turns[2]["prompt_tokens"]


def test_a_chat_turn_is_answered_as_its_whole_transcript_would_be(command):
    result = kvstream(*command, "--chat", "--json", "--kv", "fp16", stdin=b"One\nTwo\n")
    first, second = map(json.loads, result.out.splitlines())
    transcript = f"<user>One\n<assistant>{first['text']}\n<user>Two\n<assistant>"
    whole = json_of(*command, "--raw", "--kv", "fp16", "--prompt", transcript)
    assert second["token_ids"] == whole["token_ids"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_prompt_file_as_windows_saves_it(command, document, encoding):
    expected = json_of(*command, "--prompt-file", document)
    data = document.read_text("utf-8").replace("\n", "\r\n").encode(encoding)
    document.write_bytes(data)
    for source in (document, "-"):
        result = json_of(*command, "--prompt-file", source, stdin=data)
        assert all(result[key] == expected[key] for key in ("prompt_tokens", "token_ids"))


def test_another_encoding_must_be_named(command, document):
    command += ("--prompt-file", document)
    expected = json_of(*command)["token_ids"]
    document.write_bytes(document.read_text("utf-8").encode("cp1252"))
    assert "--encoding" in error_of(*command)
    assert json_of(*command, "--encoding", "cp1252")["token_ids"] == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--model", "./absent/model"), "there is no folder ./absent/model"),
        (("--model", "not/a/hub/name"), "give --model a hub name"),
        (("--prompt-file", "absent\x1b[31m.txt"), "cannot read absent\\x1b[31m.txt"),
        (("--prompt", " "), "empty"),
        (("--prompt", "x" * 5000), "4096"),
        (("--device", "cuda:63"), "--device cpu"),
        (("--device", "gpu"), "cuda:N"),
        (("--dtype", "int4"), "float32"),
        (("--kv", "int4"), "format must be one of"),
        (("--kv-budget", 8), "at least 256"),
        (("--kv-select", "none"), "indexer"),
        (("--max-new-tokens", 0), "--max-new-tokens"),
        (("--dump-kv-select", "absent/trace.bin"), "no folder"),
        (("--save-cache", "."), "folder"),
        (("--prompt-file", "same", "--save-cache", "same"), "another flag"),
        (("--load-cache", "absent"), "no saved cache"),
        (("--load-cache", __file__), "not a saved cache"),
        (("--chat", "--raw"), "--raw"),
        (("--no-such-flag",), "--help"),
    ],
)
def test_a_bad_request_gets_one_line_before_the_model_loads(command, flags, words, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load")
    assert words in error_of(*command, "--prompt", "Hello", *flags)


def test_a_cache_that_will_not_fit_in_ram_is_refused_before_the_model_loads(command, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load")
    monkeypatch.setattr(_ram, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(_ram, "available_ram", lambda: 2**19)
    assert "RAM" in error_of(*command, "--prompt", "x" * 4000)


def test_output_is_text_and_never_terminal_markup(command, monkeypatch):
    monkeypatch.setattr(
        transformers.PreTrainedTokenizerFast, "decode", lambda *_, **__: "\x1b[2J [red]"
    )
    assert kvstream(*command, "--prompt", "Hello").out == "\\x1b[2J [red]\n"
    assert printable("tab\tand é\n") == "tab\tand é\n"


def test_a_closed_pipe_gives_no_traceback(command):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ("examples/generate.py", *command[1:], "--prompt", "Hello")
    result = python(*arguments, capture_output=False, stdout=writer, stderr=-1)
    os.close(writer)
    assert result.returncode == 141
    assert "Traceback" not in result.stderr and "Exception" not in result.stderr


def test_help_imports_nothing_heavy():
    program = (
        "import sys, atexit, kvstream_torch._cli as cli; "
        "atexit.register(lambda: print({'torch', 'numpy', 'numba'} & set(sys.modules))); "
        "cli.main(['generate', '--help'])"
    )
    out = output_of("-c", program)
    assert "--kv-resident" in out
    assert out.endswith("set()\n")


def test_the_default_dtype_follows_the_processor(monkeypatch):
    from kvstream_torch._measure import hardware

    for flags, dtype in (("avx2 f16c", torch.float32), ("avx512f avx512_bf16", torch.bfloat16)):
        monkeypatch.setattr(hardware, "_cpu", lambda flags=flags: f"flags : {flags}")
        assert hardware.choose_dtype("auto", torch.device("cpu")) == dtype

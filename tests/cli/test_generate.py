import json
import os
import signal

import pytest
import torch
import transformers

from kvstream_torch import replay
from kvstream_torch._cli.models import Checkpoint
from kvstream_torch._cli.output import printable
from kvstream_torch._hf.rows.anatomy import Anatomy
from tests.cli.running import error_of, json_of, kvstream
from tests.helpers import output_of, python
from tests.hf.models import build
from tests.hf.tokenizer import TEMPLATE, byte_tokenizer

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


class Passes(list):
    """The tokens in each forward pass. `during[n]` is called in pass n, between its layers."""

    def __init__(self):
        self.during = {}

    def __call__(self, module, args):
        if type(module).__name__.endswith("DecoderLayer") and module.self_attn.layer_idx == 1:
            self.append(args[0].shape[1])
            self.during.get(len(self), lambda: None)()


@pytest.fixture
def passes(monkeypatch):
    passes, find_out = Passes(), Anatomy.__init__

    def unseen(*args):
        """Its trial passes do not count."""
        seen, during, passes.during = passes[:], passes.during, {}
        find_out(*args)
        passes[:], passes.during = seen, during

    monkeypatch.setattr(Anatomy, "__init__", unseen)
    with torch.nn.modules.module.register_module_forward_pre_hook(passes):
        yield passes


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
    for words in (
        "hit rate",
        "MiB read from RAM",
        "overflows",
        "dense cache",
        "tokens/s",
        "first token",
    ):
        assert words in ample
    assert "everything fitted" in ample and "approximate" not in ample
    assert "everything fitted" not in small and "approximate" in small
    assert "raise --kv-budget" in small and "at most 256 of" in small
    assert "sparse attention" in small and "sparse attention" not in ample
    plain = kvstream(*command, *SMALL, "--kv-prefill", "dense", "--kv-threshold", 0).err
    assert "sparse attention" not in plain and "--kv-threshold" not in plain


def test_sampling_follows_the_seed(command):
    command += ("--prompt", "Hello", "--temperature", 1)
    first, again, other = (json_of(*command, "--seed", seed)["token_ids"] for seed in (1, 1, 2))
    assert first == again != other
    for seed in (-(2**63), 2**64 - 1):
        assert json_of(*command, "--seed", seed)["token_ids"] != first


def test_a_tiny_temperature_is_greedy(command):
    greedy = json_of(*command, "--prompt", "Hello")["token_ids"]
    for temperature in (1e-5, 1e-40, 1e-320):
        result = json_of(*command, "--prompt", "Hello", "--temperature", temperature)
        assert result["token_ids"] == greedy


def test_every_path_may_begin_with_a_tilde(command, document, monkeypatch):
    monkeypatch.setenv("HOME", str(document.parent))
    command += ("--prompt-file=~/document.txt", *SMALL)
    json_of(*command, "--save-cache=~/cache", "--reuse-dir=~/kept")
    result = json_of(*command, "--load-cache=~/cache", "--dump-kv-select=~/trace")
    assert json_of("replay", "~/trace")["lookups"] == result["stats"]["lookups"]
    assert {"cache", "kept", "trace"} <= {path.name for path in document.parent.iterdir()}


@pytest.mark.parametrize("prefill", ["dense", "sparse"])
def test_chunks_end_with_the_document(command, document, passes, prefill):
    document.write_text("d" * 90)
    flags = ("--prompt-file", document, "--prompt", "q" * 19, "--prefill-chunk", 32)
    json_of(*command, *flags, "--kv-prefill", prefill, "--max-new-tokens", 2)
    assert passes == [32, 32, 30, 32, 3, 1]


def test_chunks_rotate_as_the_whole_prompt_would(command, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [1.0 + 2 * i for i in range(16)]}
    model = build(
        "phi3",
        vocab_size=257,
        hidden_size=128,
        original_max_position_embeddings=64,
        rope_parameters=rope,
    )
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    text = "Early keys must turn as slowly as late ones. " * 3
    ids = byte_tokenizer()(text, return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=12, do_sample=False)[0, len(text) :].tolist()
    flags = ("--model", tmp_path, "--raw", "--prompt", text, "--prefill-chunk", 32, "--kv", "fp16")
    for more in ((), ("--reuse-ram", "1m")):
        assert json_of(*command, *flags, *more)["token_ids"] == expected


def test_a_saved_document_serves_any_question(command, document, tmp_path):
    asking = (*command, *SMALL, "--prompt-file", document, "--prompt")
    saving = json_of(*asking, "Why?", "--kv", "q4", "--save-cache", tmp_path / "cache")
    for question in ("Why?", "And what else does the menu list?"):
        resumed = json_of(*asking, question, "--load-cache", tmp_path / "cache")
        assert resumed["token_ids"] == json_of(*asking, question, "--kv", "q4")["token_ids"]
        assert (resumed["token_ids"] == saving["token_ids"]) == (question == "Why?")
    loading = (*command, "--load-cache", tmp_path / "cache")
    whole = f"{document.read_text('utf-8')}\nWhy?"
    for prompt in ("Why?", whole):
        alone = json_of(*loading, "--prompt", prompt)
        assert all(alone[key] == saving[key] for key in ("prompt_tokens", "token_ids"))
        assert (saving["reused_tokens"], alone["reused_tokens"]) == (0, len(whole.encode()) - 2)
    assert json_of(*loading, "--chat", stdin=b"Why?\n")["token_ids"] == saving["token_ids"]
    document.write_text("Another document")
    assert "prefix" in error_of(*loading, "--prompt-file", document)


def test_a_reuse_folder_serves_the_next_run(command, document, tmp_path, passes):
    asking = (*command, "--kv", "fp16", "--prompt-file", document, "--prompt")
    first = json_of(*asking, "Why?", "--reuse-dir", tmp_path / "kept")
    passes.clear()
    second = json_of(*asking, "How?", "--reuse-dir", tmp_path / "kept", "--no-drafts")
    assert (first["reused_tokens"], second["reused_tokens"]) == (0, second["prompt_tokens"] - 16)
    assert sum(passes) == 16 + 11 and second["time_to_first_token"] > 0
    assert second["token_ids"] == json_of(*asking, "How?")["token_ids"]


@pytest.mark.parametrize("reuse", [(), ("--reuse-ram", "1g")])
def test_a_chat_reads_its_document_and_waits_for_a_question(command, document, passes, reuse):
    command += ("--prompt-file", document, "--kv", "fp16")
    assert kvstream(*command, "--chat", *reuse)[:2] == (0, "")
    read = sum(passes)
    assert read == len(document.read_bytes()) + len("<user>") - 3
    result = json_of(*command, "--chat", *reuse, stdin=b"Why?\n")
    assert result["token_ids"] == json_of(*command, "--prompt", "Why?")["token_ids"]
    assert result["reused_tokens"] == read


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_layers_that_cannot_go_back_chat_and_resume(command, family, tmp_path):
    """This template drops earlier answers, as some drop a model's thinking."""
    build(family, vocab_size=257).save_pretrained(tmp_path)
    template = TEMPLATE.replace("in messages", "in messages if m.role == 'user'")
    byte_tokenizer(template).save_pretrained(tmp_path)
    (tmp_path / "document").write_text("A short document. " * 5)
    command += ("--model", tmp_path, "--kv", "fp16", "--max-new-tokens", 4, "--chat", "--json")
    loading = ("--load-cache", tmp_path / "cache")
    runs = [
        kvstream(*command, *flags, stdin=b"And what does it say, then?\nWhy?\n")
        for flags in (
            ("--prompt-file", tmp_path / "document", "--save-cache", tmp_path / "cache"),
            loading,
            (*loading, "--reuse-ram", "1g"),
        )
    ]
    turns = [[json.loads(line) for line in run.out.splitlines()] for run in runs]
    saving, loaded, reusing = ([turn["token_ids"] for turn in run] for run in turns)
    assert len(saving) == 2 and saving == loaded == reusing
    assert ["reads it all again" in run.err for run in runs] == [True, True, False]
    assert [turn["reused_tokens"] > 90 for turn in turns[2]] == [True, True]


@pytest.mark.parametrize(("presses", "kept"), [(1, 4), (2, 3)])
def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(command, passes, presses, kept):
    command += ("--kv", "fp16", "--kv-prefill", "sparse")
    passes.during[5] = lambda: [signal.raise_signal(signal.SIGINT) for _ in range(presses)]
    result = kvstream(*command, "--chat", "--json", stdin=b"One\nTwo\n")
    first, second = map(json.loads, result.out.splitlines())
    assert (result.status, len(first["token_ids"])) == (0, kept) and "Ctrl-C" in first["notes"][-1]
    transcript = f"<user>One\n<assistant>{first['text']}\n<user>Two\n<assistant>"
    assert second["token_ids"] == json_of(*command, "--raw", "--prompt", transcript)["token_ids"]
    passes.clear()
    assert kvstream(*command, "--prompt", "One").status == 130


def test_a_chat_remembers_its_earlier_turns(command, document):
    flags = ("--chat", "--json", "--prompt-file", document, "--prompt", "Why?", *SMALL)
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


def test_a_prompt_file_as_windows_saves_it(command, document):
    expected = json_of(*command, "--prompt-file", document)
    data = document.read_text("utf-8").replace("\n", "\r\n").encode("utf-16")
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
        (("--save-cache", "absent/"), "folder"),
        (("--reuse-dir", __file__), "folder"),
        (("--reuse-disk", "1g"), "--reuse-dir"),
        (("--reuse-ram", "some"), "--reuse-ram"),
        (("--seed", 2**64), "--seed"),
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


def test_output_is_text_and_never_terminal_markup(command, monkeypatch):
    monkeypatch.setattr("kvstream_torch._text.decoder.Decoder.step", lambda *_: "\x1b[2J [red]")
    out = kvstream(*command, "--prompt", "Hello", "--max-new-tokens", 1).out
    assert out == "\\x1b[2J [red]\n"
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

import gzip
import io

import pytest

from kvstream_torch._cli.text import read_text, read_turns

TEXTS = ["a", "Hi", "???", "1+1", "café\n", "Привет, мир!", "你好，世界。\n", "\x1b[31mred 😀\n"]  # noqa: RUF001
TEXTS += ["# coding: latin-1\né\n", "A line of prose, and then another.\n" * 200]


@pytest.fixture
def read(tmp_path):
    def read(data, encoding=None):
        (tmp_path / "file").write_bytes(data)
        return read_text(str(tmp_path / "file"), encoding)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_of_any_length_needs_no_flag(read, encoding):
    for text in TEXTS:
        assert read(("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)) == text
        if encoding == "utf-8" or text[0].isascii():
            assert read(text.encode(encoding)) == text
        elif (
            "16" in encoding
        ):  # only a first letter from ASCII shows the form of a file without a mark
            with pytest.raises(ValueError, match="--encoding"):
                read(text.encode(encoding))
            assert read(text.encode(encoding), encoding) == text


def test_a_guessed_byte_order_is_named(read, capsys):
    read("Hi".encode("utf-16"))
    assert not capsys.readouterr().err
    read("Hi".encode("utf-16-be"))
    assert "UTF-16-BE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("café", "cp1252"), ("Zażółć", "cp1250"), ("Привет", "cp1251"), ("日本語です", "shift_jis")],
)
def test_a_legacy_encoding_must_be_named(read, text, encoding):
    for whole in (text, f"{text}.", f"{text} " * 500):
        with pytest.raises(ValueError, match=r"not UTF-8 at byte \d+.*--encoding"):
            read(whole.encode(encoding))
        assert read(whole.encode(encoding), encoding) == whole


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"Some plain text. " * 9 + b"\0", "NUL"),
        (bytes(64), "NUL"),
        (b"", "empty"),
        (b"\xff\xfe", "empty"),
    ],
)
def test_what_is_no_text_is_refused(read, data, words):
    with pytest.raises(ValueError, match=words):
        read(data)


@pytest.fixture
def turns(monkeypatch):
    def turns(data, typed=False, locale="utf-8"):
        stdin = io.TextIOWrapper(io.BytesIO(data), locale, newline="\n")
        stdin.isatty = lambda: typed
        monkeypatch.setattr("sys.stdin", stdin)
        return list(read_turns())

    return turns


@pytest.mark.parametrize("locale", ["utf-8", "ascii", "cp1252"])
def test_turns_keep_their_letters_with_any_line_ends_and_locale(turns, locale):
    data = "\ufeffcafé\r\n \n你好\rnaïve".encode()
    assert turns(data, locale=locale) == ["café", "你好", "naïve"]


def test_a_turn_in_another_encoding_is_never_asked(turns, capsys):
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        with pytest.raises(ValueError, match="not UTF-8"):
            turns("café\n".encode(encoding))
    assert turns(b"caf\xc3\ntea\n", typed=True) == ["tea"]
    assert "type it again" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", [None, "latin-1"])
@pytest.mark.parametrize(
    ("data", "kind"),
    [(b"%PDF-1.4\n1 0 obj", "a PDF"), (b"PK\x03\x04\x14\0", "docx"), (gzip.compress(b"a"), "gzip")],
    ids=["pdf", "docx", "gzip"],  # gzip's bytes hold the time, and workers must collect alike
)
def test_a_document_that_is_not_plain_text_is_named(read, data, kind, encoding):
    with pytest.raises(ValueError, match=f"{kind}.*save its text"):
        read(data, encoding)

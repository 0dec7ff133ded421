"""Reading text as editors and shells save it."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .output import note

_UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_REMEDY = "name its encoding with --encoding, such as --encoding"
_NOT_TEXT = {  # by their first bytes; no --encoding would help
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive, as .docx, .odt and .epub files are",
    b"\xd0\xcf\x11\xe0\xa1\xb1": "an old Office document",
    b"\x1f\x8b\x08": "compressed with gzip",
}


def read_text(path: str, encoding: str | None) -> str:
    """The file, or standard input for '-', with no byte-order mark and with Unix line ends."""
    name = "standard input" if path == "-" else path
    try:
        file = Path(os.path.expanduser(path))
        data = sys.stdin.buffer.read() if path == "-" else file.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}; check the path") from None
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise ValueError(f"{name} is {kind}; save its text as a plain UTF-8 file")
    # It tells Unicode's forms apart. Code pages are never guessed, since each decodes any file.
    codec = encoding or json.detect_encoding(data)
    label = codec.upper().removesuffix("-SIG")
    try:
        text = data.decode(codec)
    except LookupError:
        raise ValueError(f"--encoding {codec} is unknown; try utf-8 or cp1252") from None
    except UnicodeError as error:
        offset = getattr(error, "start", 0)
        raise ValueError(f"{name} is not {label} at byte {offset}; {_REMEDY} cp1252") from None
    if "\0" in text:
        message = f"{name} holds NUL characters, so it is not {label} text"
        raise ValueError(f"{message}; {_REMEDY} utf-16-le")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{name} is empty; give it some text")
    if not encoding and codec in _UNMARKED:
        note(f"note: {name} has no byte-order mark, and is read as {label}; --encoding overrides")
    return text


def read_turns() -> Iterator[str]:
    """A chat's questions: the lines of standard input that hold text, each as it arrives."""
    typed = sys.stdin.isatty()
    codec = sys.stdin.encoding if typed else "utf-8"  # the locale says nothing about a file
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=codec, errors="surrogateescape", newline=None)
    while True:
        if typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if re.search("[\0\ud800-\udfff]", line):
            if not typed:
                raise ValueError(f"standard input is not {codec.upper()} text; save it as that")
            note(f"note: that line is not {codec.upper()} text; type it again")
        elif text := line.lstrip("\ufeff").strip():
            yield text

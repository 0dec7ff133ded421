"""Reading text as editors and shells save it."""

import codecs
import sys
from pathlib import Path

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it goes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str, encoding: str | None) -> str:
    """The file, or standard input for '-', with no byte-order mark and with Unix line ends."""
    name = "standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}; check the path") from None
    encoding = encoding or _detect(data)
    remedy = "name its encoding with --encoding, such as --encoding cp1252"
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown; try utf-8 or cp1252") from None
    except UnicodeError as error:
        offset = getattr(error, "start", 0)
        raise ValueError(f"{name} is not {encoding.upper()} at byte {offset}; {remedy}") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL characters, so it is not {encoding.upper()}; {remedy}")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise ValueError(f"{name} is empty; give it some text")
    return text


def _detect(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero halves of its spaces, digits and Latin letters.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(8 * min(even, odd), len(data) // 32):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"

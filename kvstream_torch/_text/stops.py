"""Ending a text before its first stop string, while the text is still arriving."""

from collections.abc import Callable, Sequence


class Mark(str):
    """The spelling of a token that is not plain text, such as the one that ends reasoning."""


class Hidden(str):
    """The spelling of a special token, which only a stop string may see."""


class Stops:
    """`emit` gets each piece once no stop string can begin in it. A `Mark` stays whole."""

    def __init__(self, strings: Sequence[str], emit: Callable[[str], object]) -> None:
        self.strings, self._emit = strings, emit
        self._withheld: list[str] = []
        self.found: str | None = None  # the string that ended the text

    def spell(self, token: str) -> bool:
        """Whether a stop string holds all of `token`. "call" is not about <tool_call>."""
        return any(token in stop for stop in self.strings)

    def add(self, piece: str) -> None:
        if self.found or not piece:
            return
        self._withheld.append(piece)
        text, stops = "".join(self._withheld), self.strings
        if found := [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]:
            at, self.found = min(found)
            self._release(at)
            self._withheld.clear()
        else:
            opened = (at for at in range(len(text)) for stop in stops if stop.startswith(text[at:]))
            self._release(next(opened, len(text)))

    def flush(self) -> None:
        """Releases what was withheld, since no stop string will go on from it."""
        self._release(sum(map(len, self._withheld)))

    def _release(self, length: int) -> None:
        while length > 0:
            piece = self._withheld[0]
            if len(piece) <= length:
                del self._withheld[0]
            elif isinstance(piece, Mark | Hidden):
                return
            else:
                piece, self._withheld[0] = piece[:length], piece[length:]
            length -= len(piece)
            if not isinstance(piece, Hidden):
                self._emit(piece)

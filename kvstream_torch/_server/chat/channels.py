"""Reading gpt-oss's answers: messages, each with a header that names a channel or a tool."""

import regex

from .reader import Reader, any_marker

_HEADER = regex.compile(
    rf"\s*(?:<\|start\|>|<\|channel\|>|to=).{{0,512}}?{any_marker('<|message|>')}", regex.DOTALL
)
_RECIPIENT = regex.compile(r"(?<![\w.])to=(?!(?:assistant|user)\b)")
_END = regex.compile(any_marker("<|end|>", "<|start|>", "<|channel|>"))  # the first may be missing


class ChannelReader(Reader):
    def _at_start(self) -> bool:
        header = _HEADER.match(self._text, partial=True)
        if header and header.partial and not (self._is_whole and self._text.strip()):
            return False
        self._state = self._in_text
        if not header or header.partial or not self._is_genuine(header):
            return True
        self.reasoning = "analysis" in header[0].rpartition("<|channel|>")[2].split("to=")[0]
        if recipient := _RECIPIENT.search(header[0]):
            self.reasoning, self._is_calling, self._state = False, True, self._in_call
        self._drop(recipient.end() if recipient else header.end())
        self._searched = header.end() - recipient.end() if recipient else 0
        return True

    def _in_text(self) -> bool:
        found = self._search(_END)
        self._say(self._searched)
        return bool(found and self._next_message(found))

    def _in_call(self) -> bool:
        found = self._search(_END)
        if not found and not self._ended:
            return False
        body = self._text[: self._searched]
        if self._reading.tools and (found or self._is_whole) and (calls := self._parse(body)):
            self._send(calls)
        else:
            self._stops.add(f" to={body}")
        return bool(found and self._next_message(found))

    def _next_message(self, end: regex.Match[str]) -> bool:
        if end[0] != "<|end|>" and not end.start():  # no header followed it, so it is text
            self._searched = end.end()
            return True
        self._drop(end.end() if end[0] == "<|end|>" else end.start())
        self.reasoning, self._is_calling, self._state = False, False, self._at_start
        return True

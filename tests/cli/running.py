import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from kvstream_torch._cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def kvstream(*args, stdin=b""):
    """Runs the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin))),
    ):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def json_of(*args, **kwargs):
    result = kvstream(*args, "--json", **kwargs)
    assert result.status == 0, result.err
    return json.loads(result.out)


def error_of(*args, **kwargs):
    """The one line that a refused command prints."""
    result = kvstream(*args, **kwargs)
    assert result.status and not result.out
    (line,) = [line for line in result.err.splitlines() if line and "compiling" not in line]
    return line

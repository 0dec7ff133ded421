"""Errors in OpenAI's form."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._base.ram import is_out_of_memory


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        # OpenAI's clients repeat a request after any 5xx, which would read its prompt again.
        self.headers = {"x-should-retry": "false"} if code == "out_of_memory" else {}


def stopped() -> ApiError:
    return ApiError(503, "the request was stopped before its end")


def failed(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if is_out_of_memory(error):
        return ApiError(503, f"out of memory: {error}", code="out_of_memory")
    return ApiError(500, f"generation failed: {error}")


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns a ValueError into a 400 that names the request's field."""
    try:
        yield
    except ValueError as error:
        raise ApiError(400, str(error), param) from None
    except RecursionError:
        raise ApiError(400, f"{param} is nested too deeply; flatten it", param) from None

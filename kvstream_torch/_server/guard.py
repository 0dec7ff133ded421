"""Who may call. Loopback alone is no protection, since any page in a browser can reach it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .errors import ApiError

# An address, or a name that no DNS server decides on. A page can point its own name at us.
_LOCAL_HOST = re.compile(r"([\d.]+|\[[\da-f:.]+\]|([\w-]+\.)*localhost\.?)(:\d+)?", re.IGNORECASE)


class Access(NamedTuple):
    key: str | None
    origins: Sequence[str]  # the pages that may call
    loopback: bool

    def check(self, headers: Mapping[str, str], needs_key: bool = True) -> None:
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            raise ApiError(
                403,
                f"pages from {origin} may not use this server; start it with --allow-origin",
                code="origin_not_allowed",
            )
        if self.key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(key.strip().encode(), self.key.encode())
            if needs_key and (scheme.lower() != "bearer" or not right):
                message = "the API key is wrong or missing; send 'Authorization: Bearer KEY'"
                raise ApiError(401, message, code="invalid_api_key")
        elif self.loopback and not _LOCAL_HOST.fullmatch(headers.get("host", "localhost")):
            raise ApiError(
                403,
                "without a key this server answers only to localhost or an IP address; use one of "
                "those, or start it with --api-key",
                code="host_not_allowed",
            )

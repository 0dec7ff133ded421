"""Who may call. Loopback alone is no protection, since any page in a browser can reach it."""

import re
from collections.abc import Mapping, Sequence
from secrets import compare_digest
from typing import NamedTuple

from .errors import ApiError

# An address, or a name that no DNS server decides on. A page can point its own name at us.
_LOCAL_HOST = re.compile(r"([\d.]+|\[[\da-f:.]+\]|([\w-]+\.)*localhost\.?)(:\d+)?", re.IGNORECASE)


class Access(NamedTuple):
    keys: Sequence[str]
    origins: Sequence[str]  # the pages that may call
    loopback: bool

    def check(self, headers: Mapping[str, str], path: str) -> str | None:
        """Returns which of the keys the request carries."""
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            raise ApiError(
                403,
                f"pages from {origin} may not use this server; start it with --allow-origin",
                code="origin_not_allowed",
            )
        if self.keys:
            return None if path == "/health" else self._key(headers, path)
        if self.loopback and not _LOCAL_HOST.fullmatch(headers.get("host", "localhost")):
            raise ApiError(
                403,
                "without a key this server answers only to localhost or an IP address; use one of "
                "those, or start it with --api-key",
                code="host_not_allowed",
            )
        return None

    def _key(self, headers: Mapping[str, str], path: str) -> str:
        """A client may fill both headers, and one of them with another service's key."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        sent = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        right = [k for s in sent for k in self.keys if compare_digest(s.encode(), k.encode())]
        if not right:
            remedy = "send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise ApiError(
                401, f"the API key is wrong or missing; {remedy}", code="invalid_api_key"
            )
        if path == "/metrics" and right[0] != self.keys[0]:
            message = "the metrics count every tenant's requests; ask with the first --api-key"
            raise ApiError(403, message, code="key_not_allowed")
        return right[0]

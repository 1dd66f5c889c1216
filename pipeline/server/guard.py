"""Refuses a request without the key, for another host's name, or too large, before the server reads it."""

import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.server.responses import error_body


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _names_loopback(host_header: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    return False


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, max_bytes: int, *, is_local: bool) -> None:
        self._app = app
        self._key = key
        self._max_bytes = max_bytes
        self._checks_host = is_local and not key
        self._too_large = f"the request exceeds {max_bytes:,} bytes. The server's --max-request-bytes sets that limit."

    def _refusal(self, headers: Headers) -> tuple[int, str] | None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and secrets.compare_digest(
            given.encode("latin-1"), (self._key or "").encode()
        )
        if self._key and not has_key:
            return 401, "the API key is missing or wrong"
        # A web page could otherwise reach the server, by pointing a name of its own at 127.0.0.1.
        if self._checks_host and not _names_loopback(headers.get("host", "")):
            return 403, "without an API key, this server answers only to the host localhost"
        if int(headers.get("content-length", 0)) > self._max_bytes:
            return 413, self._too_large
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(Headers(scope=scope))):
            status, problem = refusal
            await JSONResponse(error_body(problem), status)(scope, receive, send)
            return
        received = 0

        async def limited() -> Message:
            """A body that comes in chunks doesn't say its length."""
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_bytes:
                raise HTTPException(413, self._too_large)
            return message

        await self._app(scope, limited, send)

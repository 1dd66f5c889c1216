"""Sends every request to the Hub through `huggingface_hub`'s own backoff, which obeys `Retry-After`.

The library does that for only some requests. It gives up at once on a call of the API, on a file's `HEAD` that gets no
answer, and on a download that is answered 503.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import datasets
import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

# Its `httpx` is the package that it runs on: httpx in version 1, and httpx2 in version 2.
from huggingface_hub.utils import http_backoff, http_stream_backoff, httpx  # type: ignore[attr-defined]

from pipeline.errors import UserError

KEYED = False

TIMEOUT = httpx.Timeout(60, connect=10)
"""For the requests that have no timeout of their own."""

# The backoff sends each attempt through the same client.
_in_backoff = ContextVar("in_backoff", default=False)


@contextmanager
def _backing_off() -> Iterator[None]:
    token = _in_backoff.set(True)
    try:
        yield
    except httpx.TransportError as error:
        # As the base class, so that a backoff further out doesn't multiply the attempts.
        raise httpx.TransportError(f"the Hub cannot be reached ({error!r})") from None
    finally:
        _in_backoff.reset(token)


def _with_timeout(options: dict[str, Any]) -> dict[str, Any]:
    return options if isinstance(options.get("timeout"), int | float) else options | {"timeout": TIMEOUT}


class _Body(httpx.SyncByteStream):
    """Makes a reset connection look like a closed one, the only kind after which `huggingface_hub` resumes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except httpx.ReadError as error:
            raise httpx.RemoteProtocolError(str(error)) from None

    def close(self) -> None:
        self._stream.close()


class _Client(httpx.Client):
    def request(self, method: Any, url: Any, **options: Any) -> httpx.Response:
        if _in_backoff.get():
            return super().request(method, url, **options)
        with _backing_off():
            return http_backoff(method, url, **_with_timeout(options))

    @contextmanager
    def stream(self, method: Any, url: Any, **options: Any) -> Iterator[httpx.Response]:
        with closing(ExitStack()) as stack:  # The backoff must not see a failure of the body, which it cannot repeat.
            if _in_backoff.get():
                response = stack.enter_context(super().stream(method, url, **options))
                response.stream = _Body(response.stream)
            else:
                with _backing_off():
                    response = stack.enter_context(http_stream_backoff(method, url, **_with_timeout(options)))
            yield response


@cache
def _client_options() -> dict[str, Any]:
    """The clients share one SSL context, because loading the certificates anew would slow down every file."""
    hooks = huggingface_hub.get_session().event_hooks
    return {"event_hooks": hooks, "follow_redirects": True, "verify": httpx.create_ssl_context()}


@contextmanager
def retrying() -> Iterator[None]:
    """Retries Hub requests inside this block only. Loading a model must still fail at once without a network."""
    options = _client_options()
    huggingface_hub.set_client_factory(lambda: _Client(**options))
    try:
        yield
    finally:
        huggingface_hub.set_client_factory(lambda: httpx.Client(timeout=None, **options))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Silences `datasets`, and turns any failure inside the block into an error that names the data set."""
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would be a request to another host for each file.
    try:
        yield
    except Exception as error:  # They raise the errors of several other libraries.
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        reason = " ".join(str(cause).split())[:400]
        raise UserError(f"hub: {name}: cannot read the data set: {reason}") from None

"""Streams a URL, and resumes the download when the connection breaks."""

import hashlib
import logging
import re
import time
from collections.abc import Generator, Iterator
from urllib.parse import unquote_to_bytes

import requests
from urllib3.exceptions import HTTPError

from pipeline.config.urls import split_url
from pipeline.errors import UserError

log = logging.getLogger(__name__)

ATTEMPTS = 5
CHUNK = 2**16


class _EndedEarlyError(Exception):
    pass


class _Download:
    def __init__(self, name: str) -> None:
        self._name = name
        self.received = 0
        self.digest = hashlib.sha256()
        self._etag: str | None = None
        self._size: int | None = None

    def headers(self) -> dict[str, str]:
        """Asks for a byte range only if the server gave a strong ETag.

        Without one, the file is fetched from its start, and the bytes received before are compared with it.
        """
        resumes = self.received and self._etag and not self._etag.startswith("W/")
        return {"Accept-Encoding": "identity"} | ({"Range": f"bytes={self.received}-"} if resumes else {})

    def _changed(self) -> UserError:
        return UserError(f"{self._name}: changed on the server during the download. Repeat the command.")

    def _start_of(self, response: requests.Response) -> int:
        """The offset in the file at which this response begins. Raises if the file has changed."""
        headers = response.headers
        part = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", ""))
        if response.status_code == 206:
            start, size = (int(part[1]), part[2]) if part else (self.received, "")
        else:
            start = 0
            size = headers.get("Content-Length", "")
        if not self.received:
            self._etag = headers.get("ETag")
            self._size = None
        if headers.get("ETag") != self._etag or (size.isdigit() and self._size not in (None, int(size))):
            raise self._changed()
        self._size = int(size) if size.isdigit() else self._size
        if start not in (0, self.received):
            raise UserError(f"{self._name}: the server sent the wrong byte range. Download it yourself.")
        return start

    def chunks(self, response: requests.Response) -> Iterator[bytes]:
        """Yields the bytes of a response that have not been received before."""
        known = self.received - self._start_of(response)
        if known:
            again = hashlib.sha256()
            while known and (chunk := response.raw.read(min(CHUNK, known), decode_content=False)):
                again.update(chunk)
                known -= len(chunk)
            if known:
                raise _EndedEarlyError
            if again.digest() != self.digest.digest():
                raise self._changed()
        while chunk := response.raw.read(CHUNK, decode_content=False):
            self.received += len(chunk)
            self.digest.update(chunk)
            yield chunk
        if self._size is not None and self.received < self._size:
            raise _EndedEarlyError


def download(url: str, name: str, *, is_page: bool = False) -> Generator[bytes, None, str]:
    """Yields the bytes, and returns their SHA-256. Messages show `name`, because a URL may hold a secret."""
    parts = split_url(url)
    assert parts, "the source's settings have checked it"
    # `requests` sends a login as Latin-1, so this spelling sends the server exactly the bytes of the URL.
    user, _, password = (unquote_to_bytes(part).decode("latin-1") for part in parts.login.partition(":"))
    login = (user, password) if parts.login else None
    progress = _Download(name)
    failures = 0
    while True:
        try:
            with requests.get(
                parts.address, auth=login, headers=progress.headers(), stream=True, timeout=60
            ) as response:
                status = response.status_code
                if status == 401 and login:
                    raise UserError(f"{name}: the server refused the login. In a password, write % as %25.")
                if 400 <= status < 500 and status not in (408, 429):
                    raise UserError(f"{name}: the server answered {status} {response.reason}. Check the URL.")
                response.raise_for_status()
                if response.headers.get("Content-Type", "").startswith("text/html") and not is_page:
                    raise UserError(f"{name}: is a web page, not a data file. Use the URL of the raw file.")
                for chunk in progress.chunks(response):
                    failures = 0
                    yield chunk
                return progress.digest.hexdigest()
        except (requests.RequestException, HTTPError, _EndedEarlyError) as error:
            failures += 1
            answered = getattr(error, "response", None)
            problem = f"status {answered.status_code}" if answered is not None else type(error).__name__
            problem = "it ended early" if isinstance(error, _EndedEarlyError) else problem
            if failures == ATTEMPTS:
                raise UserError(
                    f"{name}: the download failed {ATTEMPTS} times ({problem}). Repeat the command later."
                ) from None
            log.info("%s: %s; trying again", name, problem)
            time.sleep(0.25 * 2**failures)

"""Reads a URL as a stream that goes on where a broken connection left it."""

import logging
import time
from collections.abc import Iterator

import requests
from urllib3.exceptions import HTTPError

from pipeline.errors import UserError

log = logging.getLogger(__name__)

ATTEMPTS = 5
CHUNK = 2**16


def _chunks(response: requests.Response, skip: int) -> Iterator[bytes]:
    """For a server that ignores the range, `skip` is what was received before."""
    while chunk := response.raw.read(CHUNK, decode_content=False):
        if len(chunk) > skip:
            yield chunk[skip:]
        skip = max(0, skip - len(chunk))


def download(url: str, name: str) -> Iterator[bytes]:
    """`name` stands for the URL in messages, since a URL may hold a secret."""
    received, failures, version = 0, 0, None
    while True:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={received}-"} if received else {})
        try:
            with requests.get(url, headers=headers, stream=True, timeout=60) as response:
                status = response.status_code
                if 400 <= status < 500 and status not in (408, 429):
                    raise UserError(f"{name}: the server answered {status} {response.reason}. Check the URL.")
                response.raise_for_status()
                if response.headers.get("Content-Type", "").startswith("text/html"):
                    raise UserError(f"{name}: is a web page, not a data file. Use the address of the raw file.")
                current = response.headers.get("ETag") or response.headers.get("Last-Modified")
                if received and current != version:
                    raise UserError(f"{name}: changed on the server during the download. Repeat the command.")
                version = current
                for chunk in _chunks(response, 0 if status == 206 else received):
                    received += len(chunk)
                    failures = 0
                    yield chunk
                return
        except (requests.RequestException, HTTPError) as error:
            failures += 1
            answered = getattr(error, "response", None)
            problem = f"status {answered.status_code}" if answered is not None else type(error).__name__
            if failures == ATTEMPTS:
                raise UserError(
                    f"{name}: the download failed {ATTEMPTS} times ({problem}). Repeat the command later."
                ) from None
            log.info("%s: %s; trying again", name, problem)
            time.sleep(0.25 * 2**failures)

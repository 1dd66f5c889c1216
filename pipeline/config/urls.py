"""Splits a URL into its login and its address, and removes its secrets wherever it is shown or stored."""

import re
from typing import NamedTuple

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}://"
_HOST = re.compile(r"(?P<name>[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?(?=[/?#]|$)")
_FULL_HOST_NAME = re.compile(r"localhost|\[.*|\d+(\.\d+){3}|.+\.[^\W\d][\w-]+", re.IGNORECASE)


class Url(NamedTuple):
    scheme: str
    login: str
    """`user:password`, as it was written. Empty if there is none."""
    host: str
    """With its port."""
    rest: str
    """The path, the query and the fragment."""

    @property
    def address(self) -> str:
        """The URL to request: all but the login."""
        return f"{self.scheme}://{self.host}{self.rest}"

    @property
    def path(self) -> str:
        return re.split(r"[?#]|;\w+=", self.rest)[0]

    @property
    def has_full_host_name(self) -> bool:
        host = _HOST.match(self.host)
        return bool(host and _FULL_HOST_NAME.fullmatch(host["name"]))


def _readings(url: str) -> list[Url]:
    """Every way to split a URL, the earliest host first. People paste passwords with an unescaped `@`, `/` or `#`."""
    scheme, _, text = url.partition("://")
    starts = [0]
    if re.match(r"[^/?#]*[:@]", text):  # Otherwise there is no login, and any `@` belongs to the path or the query.
        starts += [sign.end() for sign in re.finditer("@", text)]
    hosts = filter(None, (_HOST.match(text, start) for start in starts))
    return [Url(scheme, text[: host.start()].removesuffix("@"), host[0], text[host.end() :]) for host in hosts]


def split_url(url: str) -> Url | None:
    """The likeliest way to split a URL: the first with a path and a host such as `example.org`. None without a host."""
    return max(_readings(url), key=lambda one: (one.rest.startswith("/"), one.has_full_host_name), default=None)


def is_ambiguous(url: str) -> bool:
    """Whether the login could be sent to the wrong host, because the URL can be split in another plausible way."""
    chosen = split_url(url)
    if chosen is None or not chosen.login:
        return False
    others = (one for one in _readings(url) if one != chosen and one.rest.startswith("/"))
    return any(one.has_full_host_name or len(one.login) < len(chosen.login) for one in others)


def _public(url: str) -> str:
    chosen = split_url(url)
    if chosen is None:
        scheme, _, text = url.partition("://")
        has_login = ":" in text or "@" in text
        return f"{scheme}://{'…' if has_login else re.split('[?#]', text)[0]}"
    later = [one for one in _readings(url) if len(one.login) > len(chosen.login)]
    rivals = [one for one in later if one.rest.startswith("/")]
    if not rivals:
        return f"{chosen.scheme}://{chosen.host}{chosen.path}"
    # What looks like the host may be part of a password. So only what is in the path by every reading is shown.
    last = rivals[-1]
    return f"{chosen.scheme}://…{last.path if last.path and chosen.path.endswith(last.path) else ''}"


def without_secrets(text: str) -> str:
    """`text` with each URL in it reduced to its scheme, host and path: no login, query or fragment.

    One line that starts with its only URL is taken whole, since a password may hold spaces.
    """
    if re.fullmatch(rf"{_SCHEME}.*", text) and not re.search(r"\s(https?|ftp)://", text):
        return _public(text)
    return re.sub(rf"{_SCHEME}\S+", lambda found: _public(found[0]), text)


def url_variable(url_id: str) -> str:
    """The name of the environment variable that passes a URL with its secrets from planning to the download job."""
    return f"SNAKELM_URL_{url_id[:16].upper()}"

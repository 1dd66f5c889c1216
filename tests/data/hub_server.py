"""A Hub with one data set, on loopback, that fails where a test tells it to."""

import hashlib
import json
import socket
import struct
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "some/tales"
RETRY_AFTER = 2


class Request(NamedTuple):
    method: str
    path: str
    file: str | None


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.requests = []
        self.sent = 0
        self.fault = lambda request: None
        """May give a status, or `silence`, `close` or `reset`. The last two end a reply halfway."""

    def commit(self, files):
        """Moves the branch `main`."""
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    @property
    def fetched(self):
        """The data files whose bytes were asked for."""
        return {one.file for one in self.requests if one.method == "GET" and one.file} - {"README.md"}


def _entries(files):
    folders = sorted({str(folder) for name in files for folder in PurePosixPath(name).parents} - {"."})
    found = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
    return found + [
        {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for name, body in files.items()
    ]


class _Handler(BaseHTTPRequestHandler):
    def _file(self, body, headers):
        headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        if "Range" not in self.headers:
            return 200, headers, body
        first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
        part = body[int(first) : int(last) + 1 if last else None]
        return 206, headers | {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}"}, part

    def _answer(self, path, form):
        if NAME not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = (*path.partition(NAME)[2][1:].split("/", 2), "", "")[:3]
        commit = self.server.main if revision in ("", "main") else revision
        if commit not in self.server.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.server.commits[commit]
        headers = {"X-Repo-Commit": commit}
        missing = 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        if kind == "resolve":
            return self._file(files[name], headers) if name in files else missing
        reply = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if kind == "paths-info":
            reply = [entry for entry in _entries(files) if entry["path"] in form["paths"]]
        if kind == "tree":
            depth = None if "recursive=true" in self.path.lower() else 1
            parents = {entry["path"]: list(PurePosixPath(entry["path"]).parents)[:depth] for entry in _entries(files)}
            reply = [entry for entry in _entries(files) if PurePosixPath(name) in parents[entry["path"]]]
        return (200, headers, json.dumps(reply).encode()) if reply or kind != "tree" else missing

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        request = Request(self.command, path, path.split("/", 6)[6] if "/resolve/" in path else None)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        status, headers, body = self._answer(path, form)
        if isinstance(fault, int):
            status, headers, body = fault, {"Retry-After": RETRY_AFTER} if fault == 429 else {}, b""
        if fault == "silence":
            return
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.server.sent += self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass

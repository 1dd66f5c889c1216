import base64
import gzip
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, urlsplit

import pytest

from pipeline.data.sources import urls
from pipeline.errors import UserError
from tests.data.sources import ingest, texts
from tests.projects import stories, write_jsonl

STORIES = stories(300)
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in STORIES).encode()


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`, after playing the faults in `server.faults`."""

    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        server.requests.append(path)
        server.asked = self.path, base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        fault = server.faults.pop(0) if server.faults else None
        body = server.files.get(path)
        if body is None or fault == "busy":
            self.send_response(503 if fault else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        if fault == "change":
            body = body.replace(b"fox", b"yak")
            server.etag = '"v2"' if server.etag == '"v1"' else server.etag
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-") if server.ranges else ("0", "", "")
        part = body[int(first) : int(last) + 1 if last else None]
        part = part[:1000] if fault == "short" else part
        headers = {
            "Content-Length": len(part),
            "Content-Type": server.kind,
            "ETag": server.etag,
        }
        if server.ranges and "Range" in self.headers:
            headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}"
        self.send_response(206 if "Content-Range" in headers else 200)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        part = part[: len(part) // 2] if fault == "drop" else part
        try:
            for start in range(0, len(part), 2**16):
                self.wfile.write(part[start : start + 2**16])
                server.sent += 2**16
        except ConnectionError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(urls.time, "sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests, server.ranges, server.sent = {"/a.jsonl": JSONL}, [], [], True, 0
        server.etag, server.kind = '"v1"', "application/octet-stream"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("etag", ['"v1"', 'W/"v1"', None])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_that_changes_between_two_parts_is_refused(server, etag, ranges):
    server.etag, server.ranges, server.faults = etag, ranges, ["drop", "change"]
    with pytest.raises(UserError, match="changed on the server"):
        texts(f"{server.url}/a.jsonl")


def test_a_part_that_ends_early_is_followed_by_the_rest(server):
    server.faults = ["drop", "short", "short"]
    assert texts(f"{server.url}/a.jsonl") == STORIES


def test_a_web_page_is_read_only_where_it_is_meant(server):
    server.kind = "text/html"
    server.files["/a.html"] = b"<p>Hello</p>"
    assert texts(f"{server.url}/a.html") == ["Hello"]
    with pytest.raises(UserError, match="is a web page"):
        texts(f"{server.url}/a.jsonl")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_goes_on_after_errors_and_broken_connections(server, ranges):
    server.files["/a.jsonl.gz"], server.ranges, server.faults = gzip.compress(JSONL), ranges, ["busy", "drop", "drop"]
    assert texts(f"{server.url}/a.jsonl.gz?token=secret") == STORIES
    assert len(server.requests) == 4


def test_a_checksum_is_checked_and_recorded(server):
    digest = hashlib.sha256(JSONL).hexdigest()
    assert ingest(f"{server.url}/a.jsonl", sha256=digest.upper())[1]["sha256"] == digest
    with pytest.raises(UserError, match=f"has sha256 {digest}, but"):
        texts(f"{server.url}/a.jsonl", sha256="0" * 64)


def test_a_lasting_failure_is_named_without_the_secret(server):
    with pytest.raises(UserError, match=r"^127.0.0.1/gone.txt: the server answered 404"):
        texts(f"{server.url}/gone.txt?token=secret")
    server.faults = ["busy"] * 9
    with pytest.raises(UserError, match=r"failed 5 times \(status 503\)"):
        texts(f"{server.url}/a.jsonl")


@pytest.mark.parametrize("user", ["alice", "alice@corp.example"])
@pytest.mark.parametrize("password", ["a@b", "a/b", "a:b", "a#b", "a?b", "p/s@s:w#o?r d", "100%", "é[€]", "a://b"])
@pytest.mark.parametrize("spell", [str, lambda text: quote(text, safe="")], ids=["raw", "escaped"])
def test_a_login_reaches_the_server_whatever_it_holds(server, user, password, spell):
    url = server.url.replace("//", f"//{spell(user)}:{spell(password)}@") + "/a.jsonl?key=a@b.org#token=x"
    documents, _ = ingest(url, max_documents=1)
    assert (documents[0].text, documents[0].origin) == (STORIES[0], "a.jsonl:1")
    assert server.asked == ("/a.jsonl?key=a@b.org", f"{user}:{password}".encode())


def test_no_file_of_a_run_holds_a_secret_of_its_urls(server, project):
    server.files["/b.jsonl"] = b'{"text": "a benchmark"}'
    url = server.url.replace("//", "//SECRET@corp.example:SECRET/#SECRET@") + "/{}.jsonl?key=SECRET#token=SECRET"
    project.configure(data={"text": url.format("a"), "clean": {"benchmarks": url.format("b")}}).build("data")
    assert server.asked[1] == b"SECRET@corp.example:SECRET/#SECRET"
    written = [path for path in project.results.rglob("*") if path.is_file()]
    assert any(path.name == "job.json" for path in written)
    assert [path for path in written if b"SECRET" in path.read_bytes()] == []


def test_max_tokens_stops_the_download(server):
    server.files["/big.jsonl"] = JSONL * 1500
    assert 4000 <= sum(map(len, texts(f"{server.url}/big.jsonl", max_tokens=1000))) < 4400
    assert server.sent < len(server.files["/big.jsonl"]) / 4


@pytest.mark.parametrize("streaming", [True, False])
def test_a_local_data_set_folder_is_read_by_config_and_split(tmp_path, streaming):
    write_jsonl(tmp_path / "small" / "test.jsonl", [{"text": "a"}, {"text": "b"}])
    write_jsonl(tmp_path / "large" / "test.jsonl", [{"text": "c"}])
    configs = [
        {"config_name": name, "data_files": [{"split": "test", "path": f"{name}/*"}]} for name in ("small", "large")
    ]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert texts(hub=str(tmp_path), config="small", split="test", streaming=streaming) == ["a", "b"]
    with pytest.raises(UserError, match=r"cannot read the data set: .*test"):
        texts(hub=str(tmp_path), config="small", split="train", streaming=streaming)

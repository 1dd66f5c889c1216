import gzip
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import Counter

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from pipeline.data.documents import read_documents
from pipeline.engine.planning.reasons import explain
from pipeline.errors import UserError
from pipeline.store.atomic import read_json, write_json
from pipeline.store.jobs import FIRST_VERSION
from tests.data.hub_server import NAME, RETRY_AFTER, Hub
from tests.data.sources import chats, ingest, texts
from tests.projects import Project, pairs, questions, stories, write_jsonl

STORIES = stories(180)
ROWS = [{"text": text} for text in STORIES]
either_way = pytest.mark.parametrize("streaming", [True, False])


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def shards(rows, count, suffix="parquet", encode=parquet):
    size = len(rows) // count
    return {f"data/train-{i}.{suffix}": encode(rows[i * size : (i + 1) * size]) for i in range(count)}


def card(*configs):
    return {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()}


@pytest.fixture
def server():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    """For this process, whose libraries have read the environment already. Their pauses are noted and left out."""
    resolve = socket.getaddrinfo

    def on_loopback(host, *others, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request to {host}")
        return resolve(host, *others, **options)

    server.pauses = []
    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    monkeypatch.setattr(time, "sleep", server.pauses.append)
    for module, name, value in [
        (constants, "ENDPOINT", server.url),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"),
        (constants, "HF_HUB_CACHE", str(tmp_path / "cache" / "hub")),
        (constants, "HF_ASSETS_CACHE", str(tmp_path / "cache" / "assets")),
        (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (constants, "HF_HUB_DISABLE_TELEMETRY", True),
        (huggingface_hub.hf_api.api, "endpoint", server.url),
        (datasets.config, "HF_ENDPOINT", server.url),
        (datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache" / "datasets"),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (datasets.config, "USE_PARQUET_EXPORT", False),
    ]:
        monkeypatch.setattr(module, name, value)
    yield server
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture(params=["offline mode", "unreachable"])
def disconnect(request, hub, monkeypatch):
    def disconnect():
        huggingface_hub.HfFileSystem.clear_instance_cache()
        if request.param == "unreachable":
            hub.shutdown()
            hub.socket.close()
        else:
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    return disconnect


def documents_file(project):
    (job,) = (job for job in project.plan().slots.values() if job.stage == "download")
    return project.entry(job.slot).out / "documents.parquet"


@pytest.mark.parametrize(
    ("streaming", "suffix", "encode"),
    [
        (True, "[a].parquet", parquet),
        (False, "[a].parquet", parquet),
        (True, "jsonl.gz", lambda rows: gzip.compress(jsonl(rows))),
        (False, "jsonl.gz", lambda rows: gzip.compress(jsonl(rows))),
        (True, "json", lambda rows: json.dumps(rows).encode()),
        (True, "txt", lambda rows: "".join(row["text"] + "\n" for row in rows).encode()),
    ],
)
def test_rows_come_in_order_and_are_numbered_across_files(hub, streaming, suffix, encode):
    lines = [f"Line {number}" for number in range(30)]
    commit = hub.commit(shards([{"text": line} for line in lines], 3, suffix, encode))
    documents, counts = ingest(hub=NAME, streaming=streaming)
    assert [(one.text, one.origin) for one in documents] == [(f"Line {i}", f"train row {i + 1}") for i in range(30)]
    assert (counts["records"], counts["revision"]) == (30, commit)


def test_the_card_chooses_the_files_and_their_delimiter(hub):
    files = [{"split": "test", "path": ["b.csv", "a.csv"]}]
    configs = card(
        {"config_name": "other", "data_files": "c.csv"}, {"config_name": "x", "data_files": files, "sep": ";"}
    )
    hub.commit(configs | {"a.csv": b"id;text\n1;a, a\n", "b.csv": b"id;text\n2;b, b\n", "c.csv": b"text\nc\n"})
    assert texts(hub=NAME, config="x", split="test") == ["b, b", "a, a"]
    assert hub.fetched == {"a.csv", "b.csv"}


def test_messages_of_mixed_types_come_back_as_they_were(hub, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "Yes."}]}
        for content in ("Plain?", [{"type": "text", "text": "In parts?"}]) * 2
    ]
    hub.commit(shards(rows, 2, "jsonl", jsonl))
    assert chats(None, hub=NAME) == chats(write_jsonl(tmp_path / "local.jsonl", rows))


def test_a_slice_of_a_split_is_read_without_streaming(hub):
    hub.commit(shards(ROWS, 3))
    assert texts(hub=NAME, split="train[50:70]", streaming=False) == STORIES[50:70]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hub": "some/other"}, "some/other: .*Repository Not Found"),
        ({"revision": "v9"}, "Revision Not Found"),
        ({"config": "x"}, "'x' not found"),
        ({"split": "test"}, r"Bad split: test.*'train'"),
        ({}, "data/train-1.parquet: cannot read"),
    ],
)
def test_what_cannot_be_read_is_named_at_once(hub, settings, message):
    hub.commit(shards(ROWS, 2) | {"data/train-1.parquet": b"damaged"})
    with pytest.raises(UserError, match=message):
        texts(**{"hub": NAME} | settings)
    assert not hub.pauses


@either_way
@pytest.mark.parametrize("fault", [429, 503, "silence", "close", "reset"])
def test_every_request_may_fail_twice(hub, streaming, fault):
    hub.commit(card({"config_name": "default", "data_files": "data/*"}) | shards(ROWS, 2))
    seen = Counter()

    def twice(request):
        seen[request] += 1
        return fault if seen[request] % 3 else None

    hub.fault = twice
    assert texts(hub=NAME, streaming=streaming) == STORIES
    assert hub.pauses
    assert fault != 429 or min(hub.pauses) >= RETRY_AFTER


@either_way
@pytest.mark.parametrize("cap", [{"max_documents": 60}, {"max_tokens": len("".join(STORIES[:60])) // 4}])
def test_a_cap_counts_across_files_and_leaves_the_others_on_the_hub(hub, streaming, cap):
    hub.commit(shards(ROWS, 6))
    assert texts(hub=NAME, streaming=streaming, **cap) == STORIES[:60]
    assert hub.fetched == {"data/train-0.parquet", "data/train-1.parquet"}


def test_a_cap_streams_only_the_start_of_a_large_file(hub):
    body = b"Once upon a time.\n" * 2_000_000
    hub.commit({"train.txt": body})
    assert texts(hub=NAME, max_documents=2) == ["Once upon a time."] * 2
    assert hub.sent < len(body) / 2


@pytest.mark.parametrize(
    "fill_cache",
    [
        lambda: texts(hub=NAME, streaming=False),
        lambda: datasets.load_dataset(NAME),
        lambda: huggingface_hub.snapshot_download(NAME, repo_type="dataset"),
    ],
    ids=["snakelm", "load_dataset", "hf download"],
)
def test_a_cached_data_set_needs_no_network(hub, disconnect, fill_cache):
    commit = hub.commit(shards(ROWS, 3))
    fill_cache()
    disconnect()
    for streaming in (True, False):
        documents, counts = ingest(hub=NAME, streaming=streaming)
        assert ([document.text for document in documents], counts["revision"]) == (STORIES, commit)


@pytest.mark.parametrize(
    "fill_cache",
    [
        lambda: texts(hub=NAME, streaming=False, max_documents=1),
        lambda: huggingface_hub.hf_hub_download(NAME, "data/train-0.parquet", repo_type="dataset"),
        lambda: huggingface_hub.snapshot_download(NAME, repo_type="dataset", allow_patterns="*-0.parquet"),
    ],
    ids=["snakelm", "one file", "hf download"],
)
def test_a_part_of_a_data_set_in_the_cache_is_not_taken_for_all(hub, disconnect, fill_cache):
    hub.commit(shards(ROWS, 3))
    fill_cache()
    disconnect()
    with pytest.raises(UserError, match=f"hub: {NAME}.*(offline|reach)"):
        texts(hub=NAME)


def test_a_commit_that_was_cached_without_its_branch_is_offered(hub, disconnect):
    commit = hub.commit(shards(ROWS, 3))
    datasets.load_dataset(NAME, revision=commit)
    disconnect()
    with pytest.raises(UserError, match=f"set revision: {commit}"):
        texts(hub=NAME)
    assert texts(hub=NAME, revision=commit) == STORIES


def test_another_commit_in_the_cache_is_not_taken_for_the_one_named(hub, disconnect):
    old = hub.commit(shards(ROWS[:10], 1))
    hub.commit(shards(ROWS, 3))
    datasets.load_dataset(NAME)
    disconnect()
    with pytest.raises(UserError, match=f"the cache has commit {hub.main}, not {old}"):
        texts(hub=NAME, revision=old)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "result", "rows", "files"),
    [("text", "data", ROWS, 5), ("chats", "chats", questions(60), 1), ("preferences", "preferences", pairs(), 3)],
)
def test_parallel_jobs_give_what_one_local_file_does(hub, project, key, result, rows, files):
    hub.commit(shards(rows, files))
    write_jsonl(project.folder / "local.jsonl", rows)
    local = project.configure(data={key: "local.jsonl"}).build(result).json(f"{result}/manifest.json")
    remote = project.configure(data={key: {"hub": NAME}}).build(result).json(f"{result}/manifest.json")
    assert remote["counts"] == local["counts"]
    assert remote["jobs"][0]["remote"] == {"revision": hub.main}
    found = list(read_documents(documents_file(project)))
    expected = ingest(project.folder / "local.jsonl", role=key)[0]
    assert [one.text for one in found] == [one.text for one in expected]
    assert [one.origin for one in found] == [f"train row {number + 1}" for number in range(len(rows))]
    shares = [len(list(out.iterdir())) for out in project.results.glob(".store/fetch_hub/*/out")]
    assert (sum(shares), max(shares)) == (files, -(-files // 4))


@pytest.mark.slow
@either_way
def test_a_capped_source_goes_on_after_a_failure_at_the_same_commit(hub, project, tmp_path, streaming):
    hub.commit(shards(ROWS, 6))
    project.configure(data={"text": {"hub": NAME, "max_documents": 100, "streaming": streaming}})
    hub.fault = lambda request: 503 if request.file == "data/train-2.parquet" else None
    with pytest.raises(UserError, match=r"train-2\.parquet: cannot read the data set: .*503"):
        project.build("data")
    hub.commit(shards(ROWS[::-1], 6))
    hub.fault = lambda request: None
    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache")
    project.build("data")
    assert [document.text for document in read_documents(documents_file(project))] == STORIES[:100]
    assert hub.fetched == {"data/train-2.parquet", "data/train-3.parquet"}


@pytest.mark.slow
def test_nothing_is_fetched_again_for_a_new_source_or_other_columns(hub, project):
    hub.commit(shards([{"text": text, "title": f"Tale {i}"} for i, text in enumerate(STORIES)], 2))
    project.configure(data={"text": {"hub": NAME}}).build("data")
    hub.requests.clear()
    project.configure(data={"text": ["chats.jsonl", {"hub": NAME, "text_column": "title"}]}).build("data")
    assert project.json("data/manifest.json")["counts"]["read"] == 240
    assert next(read_documents(documents_file(project))).text == "Tale 0"
    assert hub.requests == []


@pytest.mark.slow
def test_keep_knows_a_download_that_was_one_job(hub, project):
    hub.commit(shards(ROWS, 2))
    project.configure(data={"text": {"hub": NAME}}, pretrain={"steps": 2}).build("pretrain")
    job_file = documents_file(project).parents[1] / "job.json"
    job = read_json(job_file)
    source = job["options"].pop("source")
    options = job["options"] | {key: source[key] for key in ("path", "hub", "streaming")}
    write_json(job_file, job | {"version": FIRST_VERSION, "recipe": "old", "inputs": {}, "options": options})
    job_file.parent.rename(job_file.parent.with_name("0" * 16))
    for path in project.results.glob(".store/**/*.json"):
        path.write_text(path.read_text().replace(job["key"], "0" * 16))
    for stage in ("list_hub", "fetch_hub"):
        shutil.rmtree(project.results / ".store" / stage)
    plan = project.configure(keep="pretrain").plan()
    needed = plan.graph.ancestors([plan.slots["pretrain"].key])
    assert not needed.keys() & plan.pending
    assert explain(plan) == []


@pytest.mark.slow
def test_a_job_that_is_killed_halfway_fetches_only_the_rest_and_gives_the_same_bytes(hub, project, tmp_path):
    commit = hub.commit(shards(ROWS, 5))
    undisturbed = Project.create(tmp_path / "undisturbed").configure(data={"text": {"hub": NAME}}).build("data")

    hub.requests.clear()
    project.configure(data={"text": {"hub": NAME}}).plan()
    assert hub.requests == []

    # The first of the four jobs has the files 0 and 4. It fails at once here, which leaves its job file to be run.
    hub.fault = lambda request: 403 if request.file == "data/train-0.parquet" else None
    with pytest.raises(UserError, match="403"):
        project.build("data")
    (job_file,) = project.results.glob(".store/fetch_hub/*/job.json")

    in_second_file = threading.Event()
    killed = threading.Event()

    def hang(request):
        if request.file != "data/train-4.parquet":
            return None
        in_second_file.set()
        killed.wait(180)
        return "silence"

    hub.fault = hang
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-P", "-m", "pipeline.stages.download.fetch_hub", job_file]
    with subprocess.Popen(command, cwd=project.folder, env=os.environ | variables) as job:
        was_reached = in_second_file.wait(180)
        job.kill()
    killed.set()
    assert was_reached

    hub.commit(shards(ROWS[::-1], 5))
    hub.requests.clear()
    faults = {"data/train-4.parquet": [429, 503, "close"]}
    hub.fault = lambda request: faults[request.file].pop() if faults.get(request.file) else None
    project.build("data")
    assert not any(faults.values())
    assert hub.fetched == {f"data/train-{number}.parquet" for number in (1, 2, 3, 4)}
    assert project.json("data/manifest.json")["jobs"][0]["remote"] == {"revision": commit}
    assert documents_file(project).read_bytes() == documents_file(undisturbed).read_bytes()
    assert project.json("data/manifest.json")["outputs"] == undisturbed.json("data/manifest.json")["outputs"]

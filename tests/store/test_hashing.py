import hashlib
import os
import time

import pytest

from pipeline.store import hashing
from pipeline.store.atomic import replacing
from pipeline.store.hashing import HashCache


def test_a_file_is_read_once_and_again_after_an_edit_that_keeps_size_and_date(tmp_path, monkeypatch):
    reads, real = [], hashing.hash_file
    monkeypatch.setattr(hashing, "hash_file", lambda path: reads.append(path) or real(path))
    path = tmp_path / "data"
    path.write_bytes(b"one")
    time.sleep(0.05 if path.stat().st_ctime_ns % 10**9 else 2.1)
    first = HashCache(tmp_path)
    first.hash(path)
    first.save()
    assert HashCache(tmp_path).hash(path) == hashlib.sha256(b"one").hexdigest()
    assert len(reads) == 1
    before = path.stat()
    path.write_bytes(b"two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert HashCache(tmp_path).hash(path) == hashlib.sha256(b"two").hexdigest()


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "file") as scratch:
        scratch.write_text("half")
        raise OSError("full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}

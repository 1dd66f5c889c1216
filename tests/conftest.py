import functools
import gc
import importlib.metadata
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from filelock import FileLock
from hypothesis import settings

from pipeline.config.tokenizers import BpeSettings
from pipeline.store import code, syntax
from pipeline.tokenization.base import Corpus, build_tokenizer
from tests.projects import ROOT, Project, forget_own_modules, stories

# The workers share two cores, and equal thread counts make results comparable bit for bit.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Or `datasets` reports each load to a host outside.
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "GLOO_SOCKET_IFNAME": "lo"}
# The tests' models take far longer to compile than to run.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
gc.set_threshold(100_000)
# Importing TorchAX makes "jax" PyTorch's accelerator, which breaks torch.compile and peft in that process.
# So this file runs only where it is named, as the Makefile does.
collect_ignore = ["training/test_jax.py"]
# Each test has a new working directory, and so would hash all code anew.
syntax.analyse = functools.cache(syntax.analyse)
# Each job records the versions of the libraries, and flushes its files for the case of a power cut.
importlib.metadata.version = functools.cache(importlib.metadata.version)
os.fsync = lambda descriptor: None
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the contract of the model families runs, such as cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "end_to_end: runs jobs through Snakemake, each in a process; implies slow")


def is_slow(item):
    """Without the marker, too: the tests that take whole stages, and the cases for the two largest families."""
    arguments = item.callspec.params.values() if hasattr(item, "callspec") else []
    is_large = any(isinstance(value, str) and value in ("chimera", "torchtitan") for value in arguments)
    takes_stages = {"finished_once", "precision"} & set(item.fixturenames)
    return is_large or takes_stages or item.get_closest_marker("end_to_end")


def with_long_tests_first(items, workers):
    """Each worker starts on an equal slice of the list. A long test that started last would leave the others idle."""
    long = [item for item in items if item.get_closest_marker("end_to_end")]
    short = [item for item in items if not item.get_closest_marker("end_to_end")]
    ordered = []
    for worker in range(workers):
        ordered += long[worker::workers]
        missing = max(0, len(items) * (worker + 1) // workers - len(ordered))
        ordered += short[:missing]
        del short[:missing]
    return ordered + short


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in filter(is_slow, items):
        item.add_marker(pytest.mark.slow)
    yield  # pytest deselects by the markers, and groups the tests by their fixtures.
    if hasattr(config, "workerinput"):
        items[:] = with_long_tests_first(items, config.workerinput["workercount"])


def pytest_collection_finish():
    gc.freeze()  # Else each full collection searches all the libraries that the tests have imported.


@pytest.fixture(autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def speed_measured_once():
    """Each training stage would time matrix products for 0.1 s, which is longer than most of the tests' stages take."""
    from pipeline.devices.runtime import Runtime

    measure = Runtime.matmul_flops
    speeds = {}

    def remembered(runtime, *arguments, **options):
        key = (runtime.device, runtime.dtype)
        if key not in speeds:
            speeds[key] = measure(runtime, *arguments, **options)
        return speeds[key]

    with patch.object(Runtime, "matmul_flops", remembered):
        yield


@pytest.fixture(scope="session", autouse=True)
def code_hashed_once():
    """Each plan and each job would follow all of snakelm's imports again. No test edits the checkout itself."""
    hashes = code.CodeIndex.hashes
    known = {}

    def remembered(index, names):
        names = tuple(names)
        if code.ROOT != ROOT or not all(name.startswith("pipeline.") for name in names):
            return hashes(index, names)
        if names not in known:
            known[names] = hashes(index, names)
        return dict(known[names])

    with patch.object(code.CodeIndex, "hashes", remembered):
        yield


@pytest.fixture(params=["fp32", "bf16"])
def precision(request, monkeypatch):
    """What `precision: auto` means in this process, whatever the CPU has. One without bf16 emulates it."""
    monkeypatch.setattr("pipeline.devices.runtime.has_bf16", lambda device: request.param == "bf16")
    return request.param


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("SNAKELM_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the third-party corpora are absent; SNAKELM_TEST_DATA names their folder")
    return folder


@pytest.fixture(scope="session")
def tokenizer():
    texts = [*stories(200), "naïve café — 数据 🙂\n\n  indented\n\n\nend 12345"] * 2
    return build_tokenizer(BpeSettings(vocab_size=500), Corpus(1, lambda _: iter([texts])))


@pytest.fixture
def project(tmp_path):
    """A working directory with small text and chats, and nothing run yet."""
    return Project.create(tmp_path / "project")


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """For a test that imports a user's modules. Later tests don't see them."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget_own_modules(tmp_path)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, fill)` returns a folder that `fill(folder)` has filled, in whichever worker asked first."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def filled(name, fill):
        folder = shared / name
        done = shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                fill(folder)
                done.touch()
        return folder

    return filled


@pytest.fixture(scope="session")
def finished_once(once):
    """The default target, built through the real command once for all workers. Tests must not change it."""

    def run(folder):
        output = Project.create(folder).snakemake().output
        (folder / "output.txt").write_text(output)

    return Project(once("finished", run))


@pytest.fixture
def finished(finished_once, tmp_path):
    """A copy of the finished run, to change."""
    shutil.copytree(finished_once.folder, tmp_path / "project")
    return Project(tmp_path / "project")

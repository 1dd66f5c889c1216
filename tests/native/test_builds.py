"""The native code under AddressSanitizer and on ARM, and the building and keeping of its library."""

import os
import subprocess

import numpy as np
import pytest

from pipeline.devices.native import library
from pipeline.devices.native.library import FLAGS, HEADERS, OWN_CPU
from pipeline.errors import UnavailableError
from pipeline.models.dense.native import DenseStep
from pipeline.training.optim.native import SOURCE
from tests.native.cpus import AMX, HERE
from tests.projects import needs_program


def load_library(sources):
    """As a new process would."""
    return library._load.__wrapped__(sources, (OWN_CPU,))


def odd_shapes(folder, models, compiler, *flags, runner=()):
    """Compiles odd_shapes.cpp, and returns the figures that it prints for so many models."""
    includes = [f"-I{path}" for path in (HEADERS, DenseStep.source.parent, SOURCE.parent)]
    source = HERE / "odd_shapes.cpp"
    subprocess.run([compiler, *FLAGS, "-pthread", *includes, *flags, source, "-o", folder / "program"], check=True)
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # The search for leaks fails under a debugger.
    done = subprocess.run(
        [*runner, folder / "program", str(models)], check=True, stdout=subprocess.PIPE, env=environment
    )
    return np.loadtxt(done.stdout.splitlines())


@pytest.mark.slow
def test_odd_shapes_stay_within_their_memory_and_train_alike_on_arm(tmp_path):
    sanitised = ("-Og", "-fsanitize=address")
    expected = odd_shapes(tmp_path, 24, "g++", OWN_CPU, *sanitised, *AMX)
    assert expected.shape == (24, 3) and np.isfinite(expected).all()
    needs_program("aarch64-linux-gnu-g++", "qemu-aarch64")
    arm = ("-march=armv8.6-a+bf16", "-static", "-Og")
    found = odd_shapes(tmp_path, 6, "aarch64-linux-gnu-g++", *arm, runner=["qemu-aarch64", "-cpu", "max"])
    # A sampled softmax draws for each tile, and the tiles follow the vectors' width. So only the last loss is tight.
    np.testing.assert_allclose(found[:, 2], expected[:6, 2], rtol=0.01)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "name.h").write_text('#define NAME "first"\n')
    (tmp_path / "a.cpp").write_text(
        '#include "name.h"\nextern "C" __attribute__((visibility("default")))\n'
        "const char* instruction_set() { return NAME; }\n"
    )
    return tmp_path / "a.cpp"


def kept(source):
    return {path: path.stat().st_mtime_ns for path in (source.parent / "cache" / "snakelm" / "native").iterdir()}


def test_a_library_is_kept_by_its_source_its_compiler_and_its_instructions(source, monkeypatch):
    assert load_library((source,)).instructions == "first"
    first = kept(source)
    load_library((source,))
    assert kept(source) == first and len(first) == 1
    source.with_name("name.h").write_text('#define NAME "second"\n')
    assert load_library((source,)).instructions == "second"
    # With the same flags, another CPU and another compiler show in the macros.
    for count, macro in enumerate(("__AVX10__", "__clang_major__=30"), 3):
        monkeypatch.setenv("CXX", f"c++ -D{macro}")
        load_library((source,))
        assert len(kept(source)) == count


def test_a_damaged_library_is_built_again_and_a_cache_that_cannot_be_written_is_done_without(source, monkeypatch):
    path = source.parent / "cache" / "snakelm" / "native" / library._name((source,), (*FLAGS, OWN_CPU))
    path.parent.mkdir(parents=True)
    path.write_bytes(b"")
    assert load_library((source,)).instructions == "first"
    assert path.stat().st_size
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    assert load_library((source,)).instructions == "first"


def test_a_failing_compiler_is_quoted(source):
    source.write_text("#include <absent.h>\n")
    with pytest.raises(UnavailableError, match=r"'c\+\+' failed: .*absent\.h"):
        load_library((source,))
    assert not kept(source)

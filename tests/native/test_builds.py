"""The native code under AddressSanitizer and on ARM, and the building and keeping of its library."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline.devices.native import library
from pipeline.devices.native.library import FLAGS, HEADERS, OWN_CPU
from pipeline.errors import UnavailableError
from pipeline.models.native.kernels import STEP_SOURCE
from pipeline.training.optim.native import SOURCE
from tests.native.cpus import AMX, HERE
from tests.projects import needs_program


def load_library(sources):
    """As a new process would."""
    return library._load.__wrapped__(sources, (OWN_CPU,))


def odd_shapes(folder, models, compiler, *flags, runner=()):
    """Compiles odd_shapes.cpp for the step and for decoding. Returns the figures that both print for so many models."""
    includes = [f"-I{path}" for path in (HEADERS, STEP_SOURCE.parent, SOURCE.parent)]
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # The search for leaks fails under a debugger.
    figures = []
    for form in ("-DSTEP", "-DDECODING"):
        options = [*FLAGS, "-pthread", *includes, *flags, form]
        subprocess.run([compiler, *options, HERE / "odd_shapes.cpp", "-o", folder / "program"], check=True)
        command = [*runner, folder / "program", str(models)]
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment)
        figures.append(np.loadtxt(done.stdout.splitlines(), ndmin=2))
    return np.hstack(figures)


@pytest.mark.slow
def test_odd_shapes_stay_within_their_memory_and_train_and_decode_alike_on_other_cpus(tmp_path):
    expected = odd_shapes(tmp_path, 30, "g++", OWN_CPU, "-Og", "-fsanitize=address", *AMX)
    assert expected.shape == (30, 4) and np.isfinite(expected).all()
    np.testing.assert_allclose(expected[:, 3], expected[:, 0], rtol=0.01)
    needs_program("aarch64-linux-gnu-g++", "qemu-aarch64", "qemu-x86_64")
    for compiler, target, runner in (
        ("aarch64-linux-gnu-g++", "-march=armv8.6-a+bf16+dotprod", "qemu-aarch64"),
        ("g++", "-march=haswell", "qemu-x86_64"),
    ):
        found = odd_shapes(tmp_path, 9, compiler, target, "-static", "-Og", runner=[runner, "-cpu", "max"])
        np.testing.assert_allclose(found, expected[:9], rtol=0.04)  # AVX2 rounds activations to 7 bits.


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


def test_a_process_waits_for_another_that_compiles_the_same_library(source, monkeypatch):
    built = []
    build = library._build
    monkeypatch.setattr(library, "_build", lambda *given: built.append(given) or build(*given))
    with ThreadPoolExecutor() as pool:
        assert [one.instructions for one in pool.map(load_library, [(source,)] * 3)] == ["first"] * 3
    assert len(built) == 1


def test_a_failing_compiler_is_quoted(source):
    source.write_text("#include <absent.h>\n")
    with pytest.raises(UnavailableError, match=r"'c\+\+' failed: .*absent\.h"):
        load_library((source,))
    assert not kept(source)

"""Compiles C++ sources for the CPU at hand, caches the library, and loads it through `ctypes`.

The library needs no headers of PyTorch or Python. Its name is a hash of the sources, the compiler and the CPU's
instructions, because the nodes of a cluster share a home folder and differ in their CPUs.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.errors import UnavailableError
from pipeline.machine import cache_folder
from pipeline.store.atomic import sync

HEADERS = Path(__file__).parent
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd", "-fvisibility=hidden")
OWN_CPU = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
LONGEST_WAIT = 60
"""The seconds to wait for another process that compiles the same library."""
_LOADING = threading.Lock()


def _compiler(*arguments: str | Path) -> str:
    words = shlex.split(os.environ.get("CXX") or "c++")
    try:
        done = subprocess.run(
            [*words, "-fPIC", "-pthread", *arguments], capture_output=True, text=True, errors="replace", check=False
        )
    except OSError:
        raise UnavailableError(f"there is no C++ compiler '{words[0]}'. Install g++ or clang, or set CXX") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        raise UnavailableError(f"'{words[0]}' failed: {next((one for one in lines if 'error' in one), lines[-1])}")
    return done.stdout


def compiler_version() -> str:
    return _compiler("--version").partition("\n")[0]


def _name(sources: Sequence[Path], flags: Sequence[str]) -> str:
    """The cached library's file name. The compiler's predefined macros give its version and the instruction sets."""
    macros = sorted(_compiler(*flags, "-dM", "-E", "-x", "c++", os.devnull).splitlines())
    digest = hashlib.sha256(repr((flags, macros, platform.libc_ver())).encode())
    folders = [HEADERS, *(source.parent for source in sources)]
    for path in [*sources, *(header for folder in folders for header in sorted(folder.glob("*.h")))]:
        digest.update(path.read_bytes())
    return f"step-{digest.hexdigest()[:24]}.so"


def _build(sources: Sequence[Path], flags: Sequence[str], folder: Path) -> Path:
    objects = [folder / f"{number}.o" for number in range(len(sources))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source, to: _compiler(*flags, "-I", HEADERS, "-c", source, "-o", to), sources, objects))
    _compiler(*flags, "-shared", *objects, "-o", folder / "step.so")
    return folder / "step.so"


class Library:
    def __init__(self, path: Path, target: tuple[str, ...]) -> None:
        self.target = target
        """The compiler flags that say which CPU it is for."""
        try:
            self._functions = ctypes.CDLL(str(path))
        except OSError as error:
            raise UnavailableError(f"its library doesn't load: {error}") from None

    @property
    def instructions(self) -> str:
        self._functions.instruction_set.restype = ctypes.c_char_p
        return str(self._functions.instruction_set().decode())

    def call(self, name: str, *arguments: Any) -> None:
        if getattr(self._functions, name)(*arguments):
            raise MemoryError("the native kernels are out of memory")

    def address(self, name: str) -> int | None:
        return ctypes.cast(getattr(self._functions, name), ctypes.c_void_p).value


def load_library(sources: Iterable[Path], target: tuple[str, ...] = (OWN_CPU,)) -> Library:
    with _LOADING:
        return _load(tuple(sorted(source.resolve() for source in sources)), target)


def load_in_background(sources: Sequence[Path]) -> None:
    """Starts compiling in a thread. A failure is reported later, by the `load_library` that needs the result."""

    def load() -> None:
        with suppress(UnavailableError, OSError):
            load_library(sources)

    threading.Thread(target=load).start()


@cache
def _load(sources: tuple[Path, ...], target: tuple[str, ...]) -> Library:
    flags = (*FLAGS, *target)
    cached = cache_folder() / "native" / _name(sources, flags)
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # Without the lock, two processes only compile the same.
            stack.enter_context(FileLock(cache_folder() / "locks" / cached.stem, timeout=LONGEST_WAIT))
        if cached.exists():
            with suppress(UnavailableError):  # It is damaged, and is built again.
                return Library(cached, target)
        try:
            cached.parent.mkdir(parents=True, exist_ok=True)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=cached.parent)))
        except OSError:  # A home folder may be read-only.
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cached = scratch / cached.name
        built = _build(sources, flags, scratch)
        sync(built)
        return Library(built.replace(cached), target)

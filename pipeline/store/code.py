"""Finds the code that a job runs, by following imports, and hashes it.

A module or a package with the line `KEYED = False` declares that it cannot change a job's outputs. It is not hashed,
and its imports are not followed.
"""

import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store import syntax
from pipeline.store.atomic import read_json_or_empty, write_json
from pipeline.store.jobs import SCRATCH

ROOT = Path(__file__).resolve().parents[2]
OUR_PACKAGES = ("pipeline", "snakelm")
CPP_SUFFIXES = (".h", ".cpp")


def python_path() -> str:
    """The `PYTHONPATH` under which another process finds this very code."""
    return os.pathsep.join(
        dict.fromkeys(filter(None, [str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]))
    )


def is_our_module(module: str) -> bool:
    return _top(module) in OUR_PACKAGES


def _top(module: str) -> str:
    return module.partition(".")[0]


def root_of(module: str) -> Path | None:
    """The folder on the path that holds the module's top package."""
    if is_our_module(module):
        return ROOT
    # `importlib.util.find_spec` also finds an editable install.
    spec = PathFinder.find_spec(_top(module), [*sys.path, os.getcwd()]) or importlib.util.find_spec(_top(module))
    place = next(iter(spec.submodule_search_locations or ()), spec.origin) if spec else None
    return Path(place).parent if place else None


def _source_below(root: Path, module: str) -> Path | None:
    base = root.joinpath(*module.split("."))
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


def find_source(module: str) -> Path | None:
    root = root_of(module)
    return root and _source_below(root, module)


def is_ours(path: Path) -> bool:
    return any(path.is_relative_to(ROOT / package) for package in OUR_PACKAGES)


def is_installed(root: Path) -> bool:
    return root.name in ("site-packages", "dist-packages")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _other_digest(path: Path, content: bytes) -> str:
    if path.suffix in CPP_SUFFIXES:  # Without comments and layout.
        return _digest(b" ".join(re.sub(rb"//.*", b"", content).split()))
    return _digest(content.replace(b"\r\n", b"\n"))


@dataclass(frozen=True, eq=False)
class _Module:
    name: str
    root: Path
    path: Path
    facts: dict[str, Any]

    @property
    def package(self) -> str:
        return self.name if self.path.name == "__init__.py" else self.name.rpartition(".")[0]

    def files(self) -> Iterator[Path]:
        """The module's source, the Jinja templates that it names and, for one of our packages, its C++ files."""
        yield self.path
        if self.path.name == "__init__.py" and is_our_module(self.name):
            yield from (path for path in self.path.parent.iterdir() if path.suffix in CPP_SUFFIXES)
        yield from (path for name in self.facts["templates"] if (path := self.path.parent / name).is_file())


class CodeIndex:
    """Reads each file once, so make a new index to see edits. Parsed files are also cached on disk, by their hash."""

    def __init__(self) -> None:
        self._cache_file = SCRATCH / "code.json"
        self._cache = read_json_or_empty(self._cache_file)
        self._analysed = False
        self._analyser = Path(syntax.__file__).read_bytes()
        self._modules: dict[tuple[Path, str], _Module | None] = {}
        self._hashes: dict[tuple[str, ...], dict[str, str]] = {}
        self._cached_dependencies = cache(self._dependencies)
        self._cached_file_hashes = cache(self._file_hashes)
        self.read: dict[Path, bytes] = {}
        """The bytes of each file at the time when it was hashed."""

    def _facts(self, name: str, path: Path) -> dict[str, Any]:
        source = self.read[path] = path.read_bytes()
        digest = _digest(self._analyser + source)
        if self._cache.get(name, {}).get("source") != digest:
            try:
                self._cache[name] = {"source": digest, **syntax.analyse(source)}
            except SyntaxError as error:
                raise UserError(f"{path}:{error.lineno}: {error.msg}") from None
            self._analysed = True
        return dict(self._cache[name])

    def _module(self, root: Path, name: str) -> _Module | None:
        if (root, name) not in self._modules:
            path = _source_below(root, name)
            self._modules[root, name] = _Module(name, root, path, self._facts(name, path)) if path else None
        return self._modules[root, name]

    def _is_keyed(self, root: Path, name: str) -> bool:
        parent = name.rpartition(".")[0]
        if parent and not self._is_keyed(root, parent):
            return False
        module = self._module(root, name)
        return module is None or bool(module.facts["keyed"])

    def _imported_by(self, module: _Module, *, with_ours: bool) -> Iterator[tuple[Path, str]]:
        """The imports to follow: snakelm, the module's own package and, unless it is installed, modules beside it."""
        for spelled in [module.name.rpartition(".")[0], *module.facts["imports"]]:
            with suppress(ImportError):  # A relative import that leaves the package fails when it runs.
                name = importlib.util.resolve_name(spelled, module.package)
                has_neighbours = not is_our_module(module.name) and not is_installed(module.root)
                if is_our_module(name):
                    if with_ours:
                        yield ROOT, name
                elif name and (has_neighbours or _top(name) == _top(module.name)):
                    yield module.root, name

    def _existing(self, places: Iterable[tuple[Path, str]], *, keyed_only: bool) -> list[_Module]:
        modules = (self._module(*place) for place in places if not keyed_only or self._is_keyed(*place))
        return [module for module in modules if module]

    def _dependencies(self, module: _Module, keyed_only: bool) -> list[_Module]:
        return self._existing(self._imported_by(module, with_ours=keyed_only), keyed_only=keyed_only)

    def _reached(self, names: Iterable[str], *, keyed_only: bool) -> set[_Module]:
        """These modules and all that they import, at any depth, including imports inside functions."""
        places = [(root, name) for name in names if (root := root_of(name))]
        pending = self._existing(places, keyed_only=keyed_only)
        reached = set()
        while pending:
            module = pending.pop()
            if module not in reached:
                reached.add(module)
                pending += self._cached_dependencies(module, keyed_only)
        return reached

    def _file_hashes(self, module: _Module) -> dict[str, str]:
        hashes = {}
        for path in module.files():
            name = path.relative_to(module.root).as_posix()
            if path == module.path:
                hashes[name] = module.facts["hash"]
            else:
                hashes[name] = _other_digest(path, self.read.setdefault(path, path.read_bytes()))
        return hashes

    def hashes(self, names: Iterable[str]) -> dict[str, str]:
        """The hash of each file of these modules and of all that they import, by relative file name."""
        names = tuple(names)
        if names not in self._hashes:
            found: dict[str, str] = {}
            for module in self._reached(names, keyed_only=True):
                found |= self._cached_file_hashes(module)
            self._hashes[names] = dict(sorted(found.items()))
        return self._hashes[names]

    def own_files(self, names: Iterable[str]) -> dict[str, Path]:
        """The user's own files among these modules and all that they import, by relative file name."""
        own = (module for module in self._reached(names, keyed_only=False) if not is_our_module(module.name))
        files = {path.relative_to(module.root).as_posix(): path for module in own for path in module.files()}
        return dict(sorted(files.items()))

    def save(self) -> None:
        if self._analysed:
            with suppress(OSError):
                write_json(self._cache_file, self._cache)

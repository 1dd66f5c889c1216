"""The user's own code, named as `module:name`: finding it, saving it with a model, and when it may run."""

import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store.code import CodeIndex, find_source

KEYED = False

TRUST_VARIABLE = "SNAKELM_TRUST_REMOTE_CODE"
SAVED_CODE = "code"
"""The folder, inside a model folder, that holds the code of its family."""

_named_modules: set[str] = set()


def is_own(name: str) -> bool:
    return ":" in name


def module_of(name: str) -> str:
    return name.partition(":")[0]


def check_exists(name: str) -> None:
    """Raises LookupError if `module:name` doesn't exist. The module is not imported, since it may import torch."""
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        raise LookupError(f"expected module:name, such as my_module:my_name for my_module.py, found '{name}'")
    module, _, attribute = name.partition(":")
    source = find_source(module)
    if source is None:
        raise LookupError(f"there is no module '{module}' in {Path.cwd()}, and none is installed")
    if not re.search(rf"\b{attribute}\b|import \*".encode(), source.read_bytes()):
        raise LookupError(f"{source} has no '{attribute}'")


def load_object(name: str) -> Any:
    """The working directory comes last on the path, so that a file there cannot hide a library."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if module not in sys.modules:
        check_exists(name)
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, SyntaxError) as error:
        raise LookupError(f"cannot import {module}: {error}") from None
    except AttributeError as error:
        raise LookupError(str(error)) from None


def admit_modules(modules: Iterable[str]) -> None:
    """Allows model folders to use these modules without `trust_remote_code`, because the config names them."""
    _named_modules.update(modules)


def trusts_remote_code() -> bool:
    return os.environ.get(TRUST_VARIABLE) == "1"


@contextmanager
def trusting(trusted: bool) -> Iterator[None]:
    """Turns `trust_remote_code` on inside the block, through the environment so that child processes inherit it."""
    switches = trusted and not trusts_remote_code()
    if switches:
        os.environ[TRUST_VARIABLE] = "1"
    try:
        yield
    finally:
        if switches:
            del os.environ[TRUST_VARIABLE]


@cache
def own_sources(modules: tuple[str, ...]) -> dict[str, bytes]:
    """The modules' source files. They are cached when the model is built, so that a later edit isn't saved with it."""
    return {name: path.read_bytes() for name, path in CodeIndex().own_files(modules).items()}


def save_own_code(modules: Iterable[str], model_folder: Path) -> None:
    """Copies the source files into the model folder, so that it loads elsewhere and after the originals change."""
    for name, source in own_sources(tuple(modules)).items():
        target = model_folder / SAVED_CODE / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source)


def admit_saved_code(arch: str, model_folder: Path) -> None:
    """Allows a model folder's custom family if the config names it, or if the user trusts the folder's copy of it."""
    if module_of(arch) in _named_modules:
        return
    if not trusts_remote_code():
        raise UserError(
            f"{model_folder}: needs code of its own ({arch}). If you trust that, pass --trust-remote-code, or "
            f"trust_remote_code=True in Python. In a config, set model.arch: {arch} or trust_remote_code: true."
        )
    folder = (model_folder / SAVED_CODE).absolute()
    if sys.path[0] == str(folder):
        return
    # Another folder may have brought other code under the same names.
    packages = {path.relative_to(folder).parts[0].removesuffix(".py") for path in folder.rglob("*.py")}
    for module in [module for module in sys.modules if module.partition(".")[0] in packages]:
        del sys.modules[module]
    sys.path.insert(0, str(folder))

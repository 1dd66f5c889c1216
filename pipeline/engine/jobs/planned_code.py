"""Fails a job if its code was edited after planning, since its result would then be stored under the wrong key."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pipeline.config.own_code import admit_modules
from pipeline.errors import UserError
from pipeline.store.code import CodeIndex, is_ours
from pipeline.store.jobs import Job


def _changed(file: str) -> UserError:
    return UserError(f"the code in {file} changed while the run was under way. Repeat the command.")


class _ImportCheck:
    """An import hook that checks each module again, since it may be imported long after the job began."""

    def __init__(self, job: Job, read: dict[Path, bytes]) -> None:
        self._job = job
        self._read = read
        self._packages = {name.split("/")[0].removesuffix(".py") for name in job.code}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in self._packages else None
        source = Path(spec.origin).absolute() if spec and spec.origin else None
        if source is None or source not in self._read:
            return
        # A module reads its templates as it is imported.
        files = [source, *(file for file in self._read if file.suffix != ".py" and file.parent == source.parent)]
        edited = [file.as_posix() for file in files if file.read_bytes() != self._read[file]]
        if edited:
            for changed in self._job.changed_code(CodeIndex().hashes(self._job.modules)):
                if any(file.endswith(f"/{changed}") for file in edited):
                    raise _changed(changed)


@contextmanager
def planned_code(job: Job) -> Iterator[list[Path]]:
    """Checks the job's code now and at each import. Yields the paths of the user's own code files."""
    sys.path += [folder for name in job.search_path if (folder := str(Path(name).absolute())) not in sys.path]
    admit_modules(job.modules)
    index = CodeIndex()
    if changed := job.changed_code(index.hashes(job.modules)):
        raise _changed(changed[0])
    check = _ImportCheck(job, index.read)
    sys.meta_path.insert(0, check)
    try:
        yield [path for path in index.read if not is_ours(path)]
    finally:
        sys.meta_path.remove(check)

"""Runs one job: check its inputs, reuse stored work if there is any, else call the stage."""

import argparse
import errno
import importlib.metadata
import logging
import platform
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import StoppedError, UserError
from pipeline.machine import peak_memory
from pipeline.store.atomic import files_under, link, read_note, remove, sync, write_json, write_text
from pipeline.store.entries import Entry
from pipeline.store.hashing import HashCache, hash_file, hash_value
from pipeline.store.jobs import Job
from pipeline.store.manifests import FORMAT_VERSION

log = logging.getLogger(__name__)

LIBRARIES: tuple[str, ...] = (
    "torch",
    "numpy",
    "pyarrow",
    "tokenizers",
    "tiktoken",
    "safetensors",
    "datasets",
    "rensa",
    "matplotlib",
)
LIBRARIES += ("transformers", "peft", "jax", "optax", "torchax", "torchtitan", "lm_eval", "gguf")


@dataclass(frozen=True)
class Task:
    """What a stage is given. It fills `out`, and returns what its manifest should record."""

    job: Job
    store: Path
    out: Path
    work: Path
    """Survives a failure, for checkpoints. Removed when the job has finished."""
    threads: int

    def input(self, name: str) -> Path:
        return Entry.of(self.store, self.job.inputs[name]).out

    def inputs(self, prefix: str) -> list[Path]:
        """The inputs named `prefix/…`, in order."""
        return [self.input(name) for name in self.job.inputs if name.startswith(f"{prefix}/")]

    def model(self, name: str) -> Path:
        """The model folder that is this input. Without such an input, the one that the user named as `init`."""
        if name in self.job.inputs:
            return self.input(name) / self.job.inputs[name].part
        return Path(self.job.paths["config.json"]).parent

    def manifest(self, name: str) -> dict[str, Any]:
        return Entry.of(self.store, self.job.inputs[name]).manifest()

    def usage(self, name: str) -> dict[str, Any]:
        return read_note(Entry.of(self.store, self.job.inputs[name]).usage_file)


Stage = Callable[[Task], dict[str, Any]]


def _check_files(job: Job, hashes: HashCache) -> None:
    for name, digest in job.files.items():
        if hashes.hash(Path(job.paths[name])) != digest:
            raise UserError(f"{job.paths[name]}: changed while the run was under way. Repeat the command.")


def _input_digests(job: Job, store: Path, hashes: HashCache) -> dict[str, str]:
    digests = {}
    for name, ref in job.inputs.items():
        entry = Entry.of(store, ref)
        outputs = entry.outputs(ref.part)
        for file, digest in outputs.items():
            path = entry.out / file
            if not path.exists() or hashes.hash(path) != digest:
                raise UserError(
                    f"{path}: is damaged or missing. Run `snakelm verify --repair`, then repeat the command."
                )
        digests[name] = hash_value(outputs)
    return digests


def _is_intact(entry: Entry, content_key: str, hashes: HashCache) -> bool:
    manifest = read_note(entry.manifest_file)
    return (
        manifest.get("content_key") == content_key
        and entry.out.exists()
        and all(
            (entry.out / name).exists() and hashes.hash(entry.out / name) == digest
            for name, digest in manifest["outputs"].items()
        )
    )


def _prepare_work(entry: Entry, twin: Entry, content_key: str) -> None:
    """Keep checkpoints, or take over a twin's, only if they were made from the very same bytes."""
    marker = "content.json"
    if read_note(entry.work / marker).get("content_key") == content_key:
        return
    remove(entry.work)
    if read_note(twin.work / marker).get("content_key") == content_key:
        with twin.lock(wait=False) as owned:
            if owned:
                twin.work.rename(entry.work)
    write_json(entry.work / marker, {"content_key": content_key})


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("snakelm", *(name for name in LIBRARIES if name in sys.modules)):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _compute(stage: Stage, job: Job, entry: Entry, threads: int) -> dict[str, Any]:
    entry.out.mkdir()
    started, record = time.monotonic(), stage(Task(job, entry.folder.parents[1], entry.out, entry.work, threads))
    write_json(entry.usage_file, {"seconds": time.monotonic() - started, "peak_memory_bytes": peak_memory()})
    sync(entry.out)
    outputs = {}
    for name, path in files_under(entry.out).items():
        path.chmod(0o444)
        outputs[name] = hash_file(path)
    return {"outputs": outputs, "versions": _versions(), **record}


def execute(stage: Stage, job: Job, entry: Entry, threads: int) -> None:
    store = entry.folder.parents[1]
    hashes = HashCache(store)
    _check_files(job, hashes)
    digests = _input_digests(job, store, hashes)
    hashes.save()
    content_key = job.content_key(digests)
    index = store / job.stage / "by-content" / f"{content_key}.json"
    twin = Entry(entry.folder.with_name(read_note(index).get("key", job.key)))

    if _is_intact(entry, content_key, hashes):
        record = entry.manifest()
    elif _is_intact(twin, content_key, hashes):
        log.info("its inputs have the same bytes as before, so the stored result is reused")
        entry.discard()
        record = twin.manifest()
        write_json(entry.usage_file, read_note(twin.usage_file))
        entry.out.mkdir()
        for name in record["outputs"]:
            link(twin.out / name, entry.out / name)
    else:
        entry.discard()
        _prepare_work(entry, twin, content_key)
        write_json(index, {"key": job.key})
        record = _compute(stage, job, entry, threads)
        _check_files(job, hashes)

    links = {name: vars(ref) | {"sha256": digests[name]} for name, ref in job.inputs.items()}
    identity = {"format_version": FORMAT_VERSION, "stage": job.stage, "key": job.key, "recipe": job.recipe}
    identity |= {"content_key": content_key, "settings": job.settings, "files": job.files, "inputs": links}
    write_json(entry.manifest_file, identity | record | identity | {"code": job.code})
    write_json(index, {"key": job.key})
    remove(entry.work)
    write_text(entry.done, job.key + "\n")


def _start_logging(name: str, path: Path) -> None:
    logging.raiseExceptions = False  # A full disk must not bury the message in logging's own tracebacks.
    root = logging.getLogger("pipeline")
    root.setLevel(logging.INFO)
    for handler in (logging.StreamHandler(), logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")):
        handler.setFormatter(logging.Formatter(f"[{name}] %(message)s"))
        root.addHandler(handler)


def _explain(error: BaseException) -> str | None:
    """The message for a failure that is not a fault of snakelm."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted. Repeat the command to go on."
    # Libraries written in Rust and C++ wrap the system's error in their own types.
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if getattr(error, "errno", None) in codes or any(f"os error {code})" in str(error) for code in codes):
        return f"the disk is full ({error}). Free some space (see `snakelm prune`), then repeat the command to go on."
    return None


def command_line(stage: Stage) -> tuple[Path, int]:
    """The job file and the threads."""
    parser = argparse.ArgumentParser(description=stage.__doc__)
    parser.add_argument("job", type=Path, help="the job.json in an entry of the store")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    return arguments.job.absolute(), arguments.threads


def record_failure(entry: Entry, error: BaseException) -> None:
    """The first failure is the cause: when one process of a team dies, the others fail after it."""
    message = _explain(error)
    log.error("Error: %s", message or traceback.format_exc())
    with suppress(OSError):
        if isinstance(error, UserError) and not isinstance(error, StoppedError):
            entry.hopeless.touch()
        with entry.error_file.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(message or repr(error))


def main(stage: Stage) -> int:
    """The command line of every stage. Returns its exit status."""
    path, threads = command_line(stage)
    entry = Entry(path.parent)
    try:
        job = Job.read(path)
        _start_logging(" ".join(filter(None, (job.options.get("run"), job.stage))), entry.folder / "stage.log")
        with entry.lock(wait=False) as free:
            if not free:
                log.info("waiting for another process that is still at work on this stage")
        with entry.lock(wait=True):
            remove(entry.error_file)
            remove(entry.hopeless)
            execute(stage, job, entry, threads)
    except (Exception, KeyboardInterrupt) as error:
        record_failure(entry, error)
        return 1
    return 0

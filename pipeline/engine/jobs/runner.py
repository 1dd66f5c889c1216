"""Runs one job: check its code and its inputs, reuse stored work if there is any, else call the stage."""

import argparse
import gc
import importlib.metadata
import logging
import platform
import sys
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import Timeout

from pipeline.config.base import merged
from pipeline.engine.jobs.gpus import claim_gpus
from pipeline.engine.jobs.job_output import forget_failure, logging_job, record_failure
from pipeline.engine.jobs.planned_code import planned_code
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.graph import main_inputs
from pipeline.errors import UserError
from pipeline.machine import peak_memory
from pipeline.store.atomic import (
    files_under,
    link,
    read_json,
    read_note,
    remove,
    sync,
    write_json,
    write_readable_json,
    write_text,
)
from pipeline.store.entries import STATE, Entry, all_entries
from pipeline.store.hashing import HashCache, hash_file, hash_value
from pipeline.store.history import remember
from pipeline.store.jobs import KEY_LENGTH, SCRATCH, STORE, Job
from pipeline.store.manifests import FORMAT_VERSION
from pipeline.store.opened_files import NOTE as OPENED_NOTE
from pipeline.store.opened_files import changed_files, recording_opened_files
from pipeline.version import VERSION

log = logging.getLogger(__name__)

# Set for a job that the Slurm profile submitted without the executor's own srun.
OWN_STEP_VARIABLE = "SNAKELM_OWN_STEP"
LIBRARIES = ["torch", "numpy", "pyarrow", "tokenizers", "tiktoken", "safetensors", "datasets", "rensa", "matplotlib"]
LIBRARIES += ["transformers", "peft", "jax", "optax", "torchax", "torchtitan", "lm_eval", "gguf"]


def task_of(stage: Stage, job: Job, entry: Entry, threads: int) -> Task[Any]:
    settings = stage.settings.model_validate(merged(job.settings, job.options))
    return Task(job, settings, entry.folder.parents[1], entry.out, entry.work, threads)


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
        and not changed_files(manifest.get("opened", {}), hashes)
        and all(
            (entry.out / name).exists() and hashes.hash(entry.out / name) == digest
            for name, digest in manifest["outputs"].items()
        )
    )


def _read_same_bytes(stage: Stage, earlier: Entry, digests: dict[str, str]) -> bool:
    stored = earlier.job()
    if stored is None:
        return False
    inputs = {
        name: (Entry.of(earlier.folder.parents[1], ref), ref)
        for name, ref in main_inputs(stored.inputs, stage.side_edges).items()
    }
    return all(
        entry.manifest_file.exists() and entry.digest(ref.part) == digests.get(name)
        for name, (entry, ref) in inputs.items()
    )


def _prepare_work(
    stage: Stage, job: Job, entry: Entry, twin: Entry, digests: dict[str, str], hashes: HashCache
) -> dict[str, Any]:
    """Keeps checkpoints, or takes over another job's, only if they were made from the very same bytes."""
    note_name = "content.json"
    note = {"content_key": job.content_key(digests)}

    def read_note_of(other: Entry) -> dict[str, Any]:
        is_stale = changed_files(read_note(other.work / OPENED_NOTE), hashes)
        return {} if is_stale else read_note(other.work / note_name)

    if note.items() <= (own := read_note_of(entry)).items():
        return own
    remove(entry.work)
    earlier = None
    if note.items() <= (theirs := read_note_of(twin)).items():
        earlier, note = twin, theirs
    elif job.resumes and _read_same_bytes(stage, Entry(entry.folder.with_name(job.resumes)), digests):
        earlier = Entry(entry.folder.with_name(job.resumes))
        note["resumed_from"] = job.resumes
    elif job.resumes:
        log.warning(
            f"Warning: the unfinished run had other inputs, so this one starts anew. keep: {job.stage} resumes it."
        )
    if earlier:
        with suppress(Timeout, FileNotFoundError), earlier.lock.acquire(blocking=False):
            earlier.work.rename(entry.work)
    write_json(entry.work / note_name, note)
    return note


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "snakelm": VERSION}
    for name in LIBRARIES:
        if name in sys.modules:
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
    return versions


def _compute(stage: Stage, job: Job, entry: Entry, threads: int, hashes: HashCache) -> dict[str, Any]:
    entry.out.mkdir()
    started = time.monotonic()
    with planned_code(job) as own_code, recording_opened_files(own_code, entry.work, hashes) as opened:
        record = stage.run(task_of(stage, job, entry, threads))
    write_json(entry.usage_file, {"seconds": time.monotonic() - started, "peak_memory_bytes": peak_memory()})
    sync(entry.out)
    outputs = {}
    for name, path in files_under(entry.out).items():
        path.chmod(0o444)
        outputs[name] = hash_file(path)
    return {"outputs": outputs, "versions": _versions(), **({"opened": opened} if opened else {}), **record}


def _keep_state(folder: Path, entry: Entry) -> None:
    for name, path in files_under(folder).items():
        link(path, entry.state / name)


def _set_aside(job: Job, entry: Entry, opened: dict[str, str]) -> None:
    """A result of other `opened` files has this job's key. It stays in the store under a key of its own."""
    aside = replace(job, key=hash_value([job.key, opened])[:KEY_LENGTH])
    other = Entry(entry.folder.with_name(aside.key))
    other.discard()
    for name, path in files_under(entry.out).items():
        link(path, other.out / name)
    _keep_state(entry.state, other)
    aside.write(other.job_file)
    write_readable_json(other.manifest_file, entry.manifest() | {"key": aside.key})


def _mark_done(entry: Entry) -> None:
    """Snakemake compares the content of small inputs, so it stands for the outputs."""
    write_text(entry.done, entry.digest() + "\n")


def execute(stage: Stage, job: Job, entry: Entry, threads: int) -> None:
    if job.kept and entry.manifest_file.exists() and not entry.freed:  # Also under --forceall.
        _mark_done(entry)
        return
    job.write(entry.job_file)
    store = entry.folder.parents[1]
    hashes = HashCache(SCRATCH)
    _check_files(job, hashes)
    digests = _input_digests(job, store, hashes)
    hashes.save()
    content_key = job.content_key(digests)
    index = store / job.stage / "by-content" / f"{content_key}.json"
    twin = Entry(entry.folder.with_name(read_note(index).get("key", job.key)))
    opened = read_note(entry.manifest_file).get("opened", {})
    if changed_files(opened, hashes) and not entry.freed:
        _set_aside(job, entry, opened)
    if job.search_path:  # Only a user's code opens files, and then several results can share a content key.
        twin = next((other for other in all_entries(store, job.stage) if _is_intact(other, content_key, hashes)), twin)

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
        _keep_state(twin.state, entry)
    else:
        entry.discard()
        note = _prepare_work(stage, job, entry, twin, digests, hashes)
        write_json(index, {"key": job.key})
        record = _compute(stage, job, entry, threads, hashes) | note
        _check_files(job, hashes)
        _keep_state(entry.work / STATE, entry)

    links = {name: vars(ref) | {"sha256": digests[name]} for name, ref in job.inputs.items()}
    identity = {"format_version": FORMAT_VERSION, "stage": job.stage, "key": job.key, "recipe": job.recipe}
    identity |= {"content_key": content_key, "settings": job.settings, "files": job.files, "inputs": links}
    write_readable_json(entry.manifest_file, identity | record | identity | {"code": job.code})
    write_json(index, {"key": job.key})
    remove(entry.work)
    _mark_done(entry)


@dataclass(frozen=True)
class CommandLine:
    """That of every stage."""

    job_file: Path
    threads: int = 1
    invocation: Path | None = None

    @classmethod
    def parse(cls, stage: Stage) -> "CommandLine":
        gc.set_threshold(100_000)  # At the usual 700, a fifth of the imports' time is searches for garbage.
        parser = argparse.ArgumentParser(description=stage.title)
        parser.add_argument("job_file", type=Path, help="such as the job.json in an entry of the store")
        parser.add_argument("--threads", type=int, default=1)
        parser.add_argument("--invocation", type=Path, help="a record of the config, for `snakelm prune`")
        return cls(**vars(parser.parse_args()))

    @property
    def words(self) -> list[str]:
        invocation = ["--invocation", str(self.invocation)] if self.invocation else []
        return [str(self.job_file), "--threads", str(self.threads), *invocation]

    def read(self) -> tuple[Job, Entry]:
        try:
            job = Job.read(self.job_file)
        except (OSError, ValueError) as error:
            sys.exit(f"snakelm: error: {self.job_file}: cannot read it: {error}")
        in_entry = self.job_file.absolute().parent.name == job.key
        return job, Entry(self.job_file.absolute().parent) if in_entry else Entry.of(STORE.absolute(), job)


def _owning(entry: Entry) -> AbstractContextManager[object]:
    try:
        return entry.lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another process that is still at work on this stage")
        return entry.lock.acquire()


def _hasten_exit() -> None:
    """Python would spend up to a second on searching the libraries for garbage as it exits."""
    if "triton" not in sys.modules:  # Triton 3.9 would report what is then left as leaks, in 30 lines.
        gc.freeze()


def run_job(stage: Stage, command: CommandLine) -> BaseException | None:
    """Returns what made it fail, which it has reported."""
    job, entry = command.read()
    with ExitStack() as stack:
        stack.callback(_hasten_exit)
        try:
            entry.folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(logging_job(job, entry))
            stack.enter_context(_owning(entry))
            forget_failure(entry)
            if command.invocation:
                remember(entry.folder.parents[1], read_json(command.invocation), {job.slot: job.key})
            execute(stage, job, entry, command.threads)
        except (Exception, KeyboardInterrupt) as error:
            record_failure(entry, error)
            return error
    return None


def main(stage: Stage) -> int:
    """Returns the exit status."""
    claim_gpus()
    return 1 if run_job(stage, CommandLine.parse(stage)) else 0

"""Runs one job: checks its code and its inputs, reuses a stored result if there is one, or else calls the stage.

Start reading at `execute`. A job has two hashes. Its key, known when planning, covers the keys of its inputs. Its
content key, known only now, covers their bytes, so two jobs with different keys can share a result.
"""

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
    read_json_or_empty,
    remove,
    sync,
    write_json,
    write_readable_json,
    write_text,
)
from pipeline.store.code import is_our_module
from pipeline.store.entries import STATE, Entry, all_entries, damaged_file_error
from pipeline.store.hashing import HashCache, hash_file, hash_value
from pipeline.store.history import remember
from pipeline.store.jobs import KEY_LENGTH, SCRATCH, STORE, Job
from pipeline.store.manifests import FORMAT_VERSION
from pipeline.store.opened_files import NOTE as OPENED_NOTE
from pipeline.store.opened_files import changed_files, recording_opened_files
from pipeline.version import VERSION

log = logging.getLogger(__name__)

# Set if the Slurm profile submitted the job without srun, so that the job has to start its own Slurm job step.
OWN_STEP_VARIABLE = "SNAKELM_OWN_STEP"
WORK_ORIGIN = "content.json"
LIBRARIES = ["torch", "numpy", "pyarrow", "tokenizers", "tiktoken", "safetensors", "datasets", "rensa", "matplotlib"]
LIBRARIES += ["transformers", "peft", "jax", "optax", "torchax", "torchtitan", "lm_eval", "gguf"]


def task_of(stage: Stage, job: Job, entry: Entry, threads: int) -> Task[Any]:
    settings = stage.settings.model_validate(merged(job.settings, job.options))
    return Task(job, settings, entry.store, entry.out, entry.work, threads)


def _check_files(job: Job, hashes: HashCache) -> None:
    for name, digest in job.files.items():
        if hashes.hash(Path(job.paths[name])) != digest:
            raise UserError(f"{job.paths[name]}: changed while the run was under way. Repeat the command.")


def _input_digests(job: Job, store: Path, hashes: HashCache) -> dict[str, str]:
    """One hash for each input, by name. Raises if a file no longer matches its manifest."""
    digests = {}
    for name, ref in job.inputs.items():
        entry = Entry.of(store, ref)
        outputs = entry.outputs(ref.part)
        for file, digest in outputs.items():
            path = entry.out / file
            if not path.exists() or hashes.hash(path) != digest:
                raise damaged_file_error(path)
        digests[name] = hash_value(outputs)
    return digests


def _is_intact(entry: Entry, content_key: str, hashes: HashCache) -> bool:
    """Whether the entry holds a finished, current and undamaged result for this content key."""
    manifest = read_json_or_empty(entry.manifest_file)
    return (
        manifest.get("content_key") == content_key
        and entry.out.exists()
        and not changed_files(manifest.get("opened", {}), hashes)
        and all(
            (entry.out / name).exists() and hashes.hash(entry.out / name) == digest
            for name, digest in manifest["outputs"].items()
        )
    )


def _had_same_inputs(stage: Stage, earlier: Entry, digests: dict[str, str]) -> bool:
    stored = earlier.job()
    if stored is None:
        return False
    for name, ref in main_inputs(stored.inputs, stage.side_edges).items():
        source = Entry.of(earlier.store, ref)
        if not source.manifest_file.exists() or source.digest(ref.part) != digests.get(name):
            return False
    return True


def _work_origin(entry: Entry, hashes: HashCache) -> dict[str, Any]:
    """What the checkpoints in an entry's `work/` were made from. Empty if a file that the job opened has changed."""
    is_stale = changed_files(read_json_or_empty(entry.work / OPENED_NOTE), hashes)
    return {} if is_stale else read_json_or_empty(entry.work / WORK_ORIGIN)


def _prepare_work(
    stage: Stage, job: Job, entry: Entry, equivalent: Entry, digests: dict[str, str], hashes: HashCache
) -> dict[str, Any]:
    """Keeps the job's checkpoints, or takes over another job's, if they were made from exactly the same input bytes.

    Returns their origin, for the manifest.
    """
    content_key = job.content_key(digests)
    origin = _work_origin(entry, hashes)
    if origin.get("content_key") == content_key:
        return origin
    remove(entry.work)
    donor: Entry | None = equivalent
    origin = _work_origin(equivalent, hashes)
    if origin.get("content_key") != content_key:
        donor = None
        origin = {"content_key": content_key}
        if job.resumes and _had_same_inputs(stage, entry.sibling(job.resumes), digests):
            donor = entry.sibling(job.resumes)
            origin["resumed_from"] = job.resumes
        elif job.resumes:
            log.warning(
                f"Warning: the unfinished run had different inputs, so training restarts from step 0. "
                f"To resume that run instead, set keep: {job.stage}."
            )
    if donor:
        with suppress(Timeout, FileNotFoundError), donor.lock.acquire(blocking=False):
            donor.work.rename(entry.work)
    write_json(entry.work / WORK_ORIGIN, origin)
    return origin


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "snakelm": VERSION}
    for name in LIBRARIES:
        if name in sys.modules:
            with suppress(importlib.metadata.PackageNotFoundError):
                versions[name] = importlib.metadata.version(name)
    return versions


def _run_stage(stage: Stage, job: Job, entry: Entry, threads: int, hashes: HashCache) -> dict[str, Any]:
    """Calls the stage's `run`, makes its output files read-only, and returns the fields of the manifest."""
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


def _link_files(source: Path, target: Path) -> None:
    for name, path in files_under(source).items():
        link(path, target / name)


def _link_result(source: Entry, target: Entry) -> dict[str, Any]:
    """Replaces the target's result with hard links to the source's. Returns the source's manifest."""
    target.discard()
    target.out.mkdir(parents=True)
    manifest = source.manifest()
    for name in manifest["outputs"]:
        link(source.out / name, target.out / name)
    _link_files(source.state, target.state)
    write_json(target.usage_file, read_json_or_empty(source.usage_file))
    return manifest


def _set_aside_if_stale(job: Job, entry: Entry, hashes: HashCache) -> None:
    """If a file that the user's code opened has changed, the job runs again under the same key.

    The old result is first stored under a key of its own, so that undoing the change restores it.
    """
    opened = read_json_or_empty(entry.manifest_file).get("opened", {})
    if changed_files(opened, hashes) and all((entry.out / name).exists() for name in entry.outputs()):
        old_job = replace(job, key=hash_value([job.key, opened])[:KEY_LENGTH])
        aside = entry.sibling(old_job.key)
        manifest = _link_result(entry, aside)
        old_job.write(aside.job_file)
        write_readable_json(aside.manifest_file, manifest | {"key": old_job.key})


def _equivalent_entry(job: Job, entry: Entry, content_key: str, hashes: HashCache) -> Entry:
    """The entry that last ran a job with this content key. Its result or its checkpoints may be reusable."""
    if not all(map(is_our_module, job.modules)):
        # The user's code may open files, and then several results share a content key. At most one is current.
        for other in all_entries(entry.store, job.stage):
            if _is_intact(other, content_key, hashes):
                return other
    return entry.sibling(read_json_or_empty(entry.content_index(content_key)).get("key", job.key))


def _write_manifest(job: Job, entry: Entry, digests: dict[str, str], record: dict[str, Any]) -> None:
    identity = {
        "format_version": FORMAT_VERSION,
        "stage": job.stage,
        "key": job.key,
        "recipe": job.recipe,
        "content_key": job.content_key(digests),
        "settings": job.settings,
        "files": job.files,
        "inputs": {name: vars(ref) | {"sha256": digests[name]} for name, ref in job.inputs.items()},
    }
    # The identity comes first in the file, and also overrides that of a reused record.
    write_readable_json(entry.manifest_file, identity | record | identity | {"code": job.code})


def _mark_done(entry: Entry) -> None:
    """`done` holds the hash of the outputs, because Snakemake compares small input files by their content."""
    write_text(entry.done, entry.digest() + "\n")


def execute(stage: Stage, job: Job, entry: Entry, threads: int) -> None:
    """Finishes the entry: with its own result if that is intact, else with an equivalent job's, else by running."""
    if job.kept and entry.manifest_file.exists() and not entry.freed:  # `keep:` holds even under --forceall.
        _mark_done(entry)
        return
    job.write(entry.job_file)
    hashes = HashCache(SCRATCH)
    _check_files(job, hashes)
    digests = _input_digests(job, entry.store, hashes)
    hashes.save()
    content_key = job.content_key(digests)
    _set_aside_if_stale(job, entry, hashes)
    equivalent = _equivalent_entry(job, entry, content_key, hashes)

    if _is_intact(entry, content_key, hashes):
        record = entry.manifest()
    elif _is_intact(equivalent, content_key, hashes):
        log.info("its inputs have the same bytes as before, so the stored result is reused")
        record = _link_result(equivalent, entry)
    else:
        entry.discard()
        origin = _prepare_work(stage, job, entry, equivalent, digests, hashes)
        # Indexed before it runs, so that an equivalent job can find the checkpoints if this one is interrupted.
        write_json(entry.content_index(content_key), {"key": job.key})
        record = _run_stage(stage, job, entry, threads, hashes) | origin
        _check_files(job, hashes)
        _link_files(entry.work / STATE, entry.state)

    _write_manifest(job, entry, digests, record)
    write_json(entry.content_index(content_key), {"key": job.key})
    remove(entry.work)
    _mark_done(entry)


@dataclass(frozen=True)
class CommandLine:
    """The arguments that every stage's module takes."""

    job_file: Path
    threads: int = 1
    invocation: Path | None = None

    @classmethod
    def parse(cls, stage: Stage) -> "CommandLine":
        gc.set_threshold(100_000)  # At the default of 700, garbage collection takes a fifth of the import time.
        parser = argparse.ArgumentParser(description=stage.title)
        parser.add_argument("job_file", type=Path, help="such as the job.json in an entry of the store")
        parser.add_argument("--threads", type=int, default=1)
        parser.add_argument("--invocation", type=Path, help="a record of the config, for `snakelm prune`")
        return cls(**vars(parser.parse_args()))

    @property
    def argv(self) -> list[str]:
        """The arguments from which `parse` would build this again."""
        invocation = ["--invocation", str(self.invocation)] if self.invocation else []
        return [str(self.job_file), "--threads", str(self.threads), *invocation]

    def read(self) -> tuple[Job, Entry]:
        try:
            job = Job.read(self.job_file)
        except (OSError, ValueError) as error:
            sys.exit(f"snakelm: error: {self.job_file}: cannot read it: {error}")
        in_entry = self.job_file.absolute().parent.name == job.key
        return job, Entry(self.job_file.absolute().parent) if in_entry else Entry.of(STORE.absolute(), job)


def _lock(entry: Entry) -> AbstractContextManager[object]:
    try:
        return entry.lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another process that is still running this job")
        return entry.lock.acquire()


def _hasten_exit() -> None:
    """Skips the garbage collection at exit, which takes up to a second with the large libraries loaded."""
    if "triton" not in sys.modules:  # Triton 3.9 would report what is then left as leaks, in 30 lines.
        gc.freeze()


def run_job(stage: Stage, command: CommandLine) -> BaseException | None:
    """Runs the job that the command line names. If it fails, the error is logged, recorded and returned."""
    job, entry = command.read()
    with ExitStack() as stack:
        stack.callback(_hasten_exit)
        try:
            entry.folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(logging_job(job, entry))
            stack.enter_context(_lock(entry))
            forget_failure(entry)
            if command.invocation:
                remember(entry.store, read_json(command.invocation), {job.slot: job.key})
            execute(stage, job, entry, command.threads)
        except (Exception, KeyboardInterrupt) as error:
            record_failure(entry, error)
            return error
    return None


def main(stage: Stage) -> int:
    """The entry point of a stage's module. Returns the exit status."""
    claim_gpus()
    return 1 if run_job(stage, CommandLine.parse(stage)) else 0

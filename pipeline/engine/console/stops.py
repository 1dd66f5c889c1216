"""Prints the last lines of a run that failed or was interrupted."""

from collections.abc import Iterator, Sequence

from pipeline.engine.console.commands import Commands, arguments_to_try
from pipeline.engine.jobs.job_output import INTERRUPTED, job_name
from pipeline.engine.snakemake.adapter import SnakemakeAdapter, mtime_of
from pipeline.engine.terminal import ERROR, say, show
from pipeline.machine import DISK_FULL
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE, Job
from pipeline.store.runs import StoredRun, read_run


def has_own_error(job: Job, since: float) -> bool:
    """Whether the job has recorded an error in this run, other than an interruption."""
    error_file = Entry.of(STORE, job).error_file
    return mtime_of(error_file) >= since and error_file.read_text(encoding="utf-8") != INTERRUPTED


def _reason(job: Job, adapter: SnakemakeAdapter, since: float) -> str:
    entry = Entry.of(STORE, job)
    if mtime_of(entry.error_file) >= since:
        return entry.error_file.read_text(encoding="utf-8") or DISK_FULL  # Only a full disk leaves it empty.
    if adapter.pipeline.stages[job.stage].trains and entry.work.exists() and mtime_of(entry.log) >= since:
        return f"{job.stage} was killed. If memory ran out, halve its batch_size and double its grad_accum."
    return f"{job.stage} was killed, or could not start. Snakemake's log in .snakemake/log/ has its exit status."


def explain_failures(failed: Sequence[Job], adapter: SnakemakeAdapter, commands: Commands, since: float) -> None:
    """Prints each distinct error once. `since` is the run's start time, to tell its error files from older ones."""
    by_reason: dict[str, list[Job]] = {}
    for job in failed:
        by_reason.setdefault(_reason(job, adapter, since), []).append(job)
    for reason, (job, *others) in by_reason.items():
        say(f"error: {reason}", ERROR)
        log = Entry.of(STORE, job).log
        more = f" and {len(others):,} more" if others else ""
        if log.exists():
            show(f"In {job_name(job)}{more}. Its log: {commands.path(log)}")


def _finish_or_try(run: StoredRun, adapter: SnakemakeAdapter, commands: Commands) -> Iterator[str]:
    job = run.job
    keys = f"{{continue_from: {run.id}, steps: {run.steps_to_finish}}}"
    finish = f"To finish {job.stage} early, with {run.steps_to_finish - run.steps:,} more steps"
    if len(adapter.plan.runs) > 1 or job.run:
        yield f"{finish}, put this run's settings in a config of their own, and add:"
        yield f"  {job.stage}: {keys}"
    elif adapter.invocation.is_section:
        yield f"{finish}, add these keys to the config:"
        yield f"  {job.stage}: {keys}"
    else:
        yield f"{finish}:"
        yield f"  {commands.with_config(f'{job.stage}={keys}')}"
    variant = adapter.plan.variant_of(job)
    if not variant.setup.stand_in:
        yield "To try the checkpoint:"
        yield f"  {commands.in_working_directory(*arguments_to_try(variant, job, run.id))}"


def explain_interruption(started: Sequence[Job], adapter: SnakemakeAdapter, commands: Commands) -> None:
    lines = ["", "Stopped. The stages that had finished are kept." if started else "Stopped."]
    saved = []
    for job in started:
        entry = Entry.of(STORE, job)
        if adapter.pipeline.stages[job.stage].trains and not entry.done.exists():
            if run := read_run(entry):
                planned = f" of {run.planned_steps:,}" if run.planned_steps else ""
                lines.append(f"{job_name(job)} is saved at step {run.steps:,}{planned}, as the run {run.id}.")
                saved.append(run)
            else:
                lines.append(f"{job_name(job)} had not saved a checkpoint yet.")
    lines += ["To resume, repeat the command:", f"  {commands.again()}"]
    if saved and not saved[0].finished:
        lines += _finish_or_try(saved[0], adapter, commands)
    show("\n".join(lines))

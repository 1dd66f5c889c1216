"""The training runs that the store holds, finished or not."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.entries import Entry, all_entries, run_note
from pipeline.store.jobs import Job, Ref

ID_DIGITS = 8
# The stage's name keeps YAML from reading the digits as a number.
RUN_ID = re.compile(rf"([a-z_]+)-([0-9a-f]{{{ID_DIGITS}}})")
DECAY_SHARE = 0.2
FEWEST_DECAY_STEPS = 10
METRICS = "metrics.jsonl"


def run_id(job: Job | Ref) -> str:
    return f"{job.stage}-{job.key[:ID_DIGITS]}"


def continued_id(job: Job) -> str | None:
    """The job's `continue_from`: the id of the stored run that it continues, if any."""
    section = job.settings.get(job.stage)
    return section.get("continue_from") if isinstance(section, dict) else None


@dataclass(frozen=True)
class StoredRun:
    job: Job
    entry: Entry
    finished: bool
    date: datetime
    """When it finished, or last saved."""
    steps: int
    """The steps that it trained or, if it is unfinished, the step of its last checkpoint."""
    planned_steps: int | None
    parameters: int | None
    loss: float | None
    """The lowest validation loss."""
    reward: float | None
    """The highest validation reward, for an RL run."""
    records: list[dict[str, Any]]
    """The lines of `metrics.jsonl`, up to `steps`."""

    @property
    def id(self) -> str:
        return run_id(self.job)

    @property
    def steps_to_finish(self) -> int:
        """The total number of steps that finishes a stopped run early, with a short learning rate decay."""
        steps = self.steps + max(FEWEST_DECAY_STEPS, round(DECAY_SHARE * self.steps))
        return max(self.steps + 1, min(steps, self.planned_steps or steps))

    def _states(self) -> list[Path]:
        paths = filter(None, [self.entry.kept_state, *self.entry.checkpoints])
        return sorted((path for path in paths if run_note(path).exists()), key=checkpoint_step)

    @property
    def can_continue(self) -> bool:
        return bool(self._states())

    def states(self) -> list[Path]:
        """The checkpoints that `continue_from` can start from, the earliest first. Raises `UserError` if none."""
        if states := self._states():
            return states
        raise UserError(
            f"the store has no optimiser state of {self.id} to continue from. It was pruned, `keep_state` was off, or "
            f"an earlier release trained the model. {self.job.stage}.init can start from a copy of the model, with a "
            "new optimiser. If you have already trained with these settings and only the code has changed, "
            f"`keep: {self.job.stage}` keeps that model."
        )

    def too_short(self) -> UserError:
        enough = 2 * self.steps if self.finished else self.steps_to_finish
        return UserError(
            f"the length counts the steps that {self.id} has already trained, and its earliest saved state is at step "
            f"{checkpoint_step(self.states()[0]):,}. Set a greater total, such as {self.job.stage}.steps: {enough}."
        )


def _records(path: Path) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    with suppress(OSError, ValueError), path.open(encoding="utf-8") as file:  # A kill can cut the last line.
        records += map(json.loads, file)
    return records


def checkpoint_step(path: Path) -> int:
    return int(path.name.split("-")[1])


def read_run(entry: Entry) -> StoredRun | None:
    """The training run in an entry. None if the entry has neither a model nor a checkpoint."""
    job = entry.job()
    manifest = read_json_or_empty(entry.manifest_file)
    finished = "steps" in manifest and (entry.out / METRICS).exists()
    if job is None or not (finished or entry.checkpoints):
        return None
    facts = manifest if finished else read_json_or_empty(run_note(entry.checkpoints[-1]))
    last_written = entry.out / METRICS if finished else entry.checkpoints[-1]
    steps = manifest["steps"] if finished else checkpoint_step(last_written)
    records = _records((entry.out if finished else entry.work) / METRICS)
    date = datetime.fromtimestamp(last_written.stat().st_mtime).astimezone()
    records = [record for record in records if record["step"] <= steps]
    losses = [record["val_loss"] for record in records if "val_loss" in record]
    rewards = [record["val_reward"] for record in records if "val_reward" in record]
    loss = facts.get("best_val_loss", min(losses, default=None))
    reward = facts.get("best_val_reward", max(rewards, default=None))
    return StoredRun(
        job, entry, finished, date, steps, facts.get("steps"), facts.get("parameters"), loss, reward, records
    )


def stored_runs(store: Path, stages: Iterable[str]) -> list[StoredRun]:
    """The runs of these training stages, the oldest first."""
    runs = (read_run(entry) for stage in stages for entry in all_entries(store, stage))
    return sorted(filter(None, runs), key=lambda run: run.date)


def job_named(store: Path, name: str) -> Job:
    """The job of the run with this id, even if its outputs are gone."""
    match = RUN_ID.fullmatch(name)
    folders = sorted(store.glob(f"{match[1]}/{match[2]}*")) if match else []
    for job in filter(None, (Entry(folder).job() for folder in folders)):
        return job
    raise UserError(f"{store.parent} holds no run named {name!r}. `snakelm runs` lists them.")


def find_run(store: Path, name: str) -> StoredRun:
    if run := read_run(Entry.of(store, job_named(store, name))):
        return run
    raise UserError(f"{name} has neither a model nor a checkpoint. `snakelm runs` lists those that have.")


def continued_job(store: Path, job: Job) -> Job | None:
    """The job of the run that `job` continues, if the store has it."""
    with suppress(UserError):
        return job_named(store, continued_id(job) or "")
    return None

"""What the training stages share: reading their job file, and starting their processes."""

import importlib
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pipeline.config.training import LORA_MODULE, LoraSettings, TrainSettings
from pipeline.data.batches import Rows
from pipeline.data.seeding import stream_seed
from pipeline.errors import StoppedError, UserError
from pipeline.models.folders import SavedModel, load_model
from pipeline.store import runner
from pipeline.store.entries import Entry
from pipeline.store.jobs import Job
from pipeline.store.runner import Stage, Task
from pipeline.team import Team
from pipeline.training.assembly import Assignment
from pipeline.training.launching import launch
from pipeline.training.run import train

S = TypeVar("S", bound=TrainSettings)


def stage_settings(job: Job, kind: type[S]) -> S:
    """The keyed settings, joined again with the options that say how to carry them out."""
    keyed = {key: value for key, value in job.settings[job.stage].items() if key != "global_batch"}
    return kind(**keyed, **job.options[job.stage])


def _start(task: Task, settings: TrainSettings) -> SavedModel | None:
    job = task.job
    if "parent" not in job.inputs and not job.paths:
        return None
    start = load_model(task.model("parent"), job.settings.get("model"), to_train=True)
    if isinstance(settings.lora, LoraSettings):
        seed = stream_seed(job.settings["seed"], "adapters")
        lora = importlib.import_module(LORA_MODULE)
        return lora.with_lora(start, task.model("parent"), settings.lora, seed, job.settings["base"])
    return start


def train_job(task: Task, settings: TrainSettings, rows: Rows, validation: Rows, **more: Any) -> dict[str, Any]:
    """`more` are further fields of the assignment."""
    job, options, start, team = task.job, task.job.options, _start(task, settings), Team.join()
    if team.size != (world := options["processes"] * options["nodes"]):
        raise UserError(f"this job's batch is for {world} processes, and {team.size} were started")
    more |= {"tokenizer": start.tokenizer} if start else {}
    assignment = Assignment(
        stage=job.stage,
        settings=settings,
        shape={} if start else job.settings["model"],
        start=start,
        train=rows,
        validation=validation,
        seed=job.settings["seed"],
        free_batch=job.settings[job.stage]["global_batch"] == "auto",
        device=options["device"],
        team=team,
        sharded=options["sharding"] == "fsdp",
        **more,
    )
    events = task.store.parent / "tensorboard" / options.get("run", "") / job.stage if settings.tensorboard else None
    return train(assignment, task.threads, task.out, task.work, events)


def _lead(stage: Stage, team: Team) -> int:
    """The others wait to hear whether there is anything to compute."""
    told = False

    def announced(task: Task) -> dict[str, Any]:
        nonlocal told
        told = team.decide(True)
        return stage(task)

    status = runner.main(announced)
    if not told:
        team.decide(False)
    return status


def _follow(stage: Stage, team: Team, path: Path, threads: int) -> None:
    entry = Entry(path.parent)
    logging.basicConfig(format=f"[process {team.rank}] %(message)s")
    logging.getLogger("pipeline").setLevel(logging.ERROR)
    if team.decide(False):
        with suppress(StoppedError):  # The lead reports it, once it has saved.
            stage(Task(Job.read(path), entry.folder.parents[1], entry.out, entry.work, threads))


def main(stage: Stage) -> int:
    """Under torchrun only the lead keeps the store. Without it, a job of several processes starts torchrun."""
    path, threads = runner.command_line(stage)
    try:
        job = Job.read(path)
        status = launch(job, [f"pipeline.stages.{job.stage}", *sys.argv[1:]], threads)
        if status is not None:
            return status
        team = Team.join()
        if team.leads:
            return _lead(stage, team)
        _follow(stage, team, path, threads)
    except (Exception, KeyboardInterrupt) as error:
        runner.record_failure(Entry(path.parent), error)
        return 1
    return 0

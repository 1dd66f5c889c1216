"""Reads the parts of a job file that all training stages share."""

from pathlib import Path
from typing import TypeVar

from pipeline.config.models import model_settings
from pipeline.config.training import TrainSettings
from pipeline.models.folders import SavedModel, load_model
from pipeline.store.jobs import Job

S = TypeVar("S", bound=TrainSettings)


def stage_settings(job: Job, kind: type[S]) -> S:
    """The keyed settings, joined again with the options that say how to carry them out."""
    keyed = {key: value for key, value in job.settings[job.stage].items() if key != "global_batch"}
    return kind(**keyed, **job.options[job.stage])


def init_model(job: Job) -> SavedModel | None:
    """The folder that `init` names, if any."""
    if not job.paths:
        return None
    return load_model(Path(job.paths["config.json"]).parent, model_settings(job.settings["model"]))

"""Divides `eval.tasks` into the names of lm-evaluation-harness tasks and the user's own files."""

import re
from pathlib import Path

from pipeline.config.data_roles import TASKS
from pipeline.config.outputs import EvalSettings
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning.sources import PlannedSource, plan_sources

EVAL_EXTRA = {"eval": "eval.tasks"}


def harness_names(settings: EvalSettings) -> tuple[str, ...]:
    paths = (source.path for source in settings.tasks if source.path)
    return tuple(path for path in paths if re.fullmatch(r"[\w-]+", path) and not Path(path).exists())


def task_sources(variant: Variant) -> list[PlannedSource]:
    """The user's files under `eval.tasks`."""
    settings = variant.config.eval
    names = harness_names(settings)
    files = tuple(source for source in settings.tasks if source.path not in names)
    return plan_sources(variant, TASKS, files)

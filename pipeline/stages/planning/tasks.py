"""Tells the harness's own tasks from the user's files."""

import re
from pathlib import Path

from pipeline.config.outputs import EvalSettings

EVAL_EXTRA = {"eval": "eval.tasks"}


def harness_names(settings: EvalSettings) -> tuple[str, ...]:
    paths = (source.path for source in settings.tasks if source.path)
    return tuple(path for path in paths if re.fullmatch(r"[\w-]+", path) and not Path(path).exists())

"""The scores of runs as one table, for the report and for `snakelm.results`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pipeline.config.experiments import BASE
from pipeline.errors import UserError
from pipeline.store.atomic import read_json

METRICS = "eval/metrics.json"


def score_table(runs: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> pd.DataFrame:
    """From the scores by run and model. Nested ones get dotted names, such as `tasks.hellaswag.score`."""
    return pd.json_normalize(
        [{"run": run, "model": model, **scores} for run, models in runs.items() for model, scores in models.items()]
    )


def results(folder: str | os.PathLike[str] = ".") -> pd.DataFrame:
    """A row for each scored model of each run. `folder` is a working directory, its `results/`, or an experiment's."""
    given = Path(folder).expanduser()
    home = given / "results" if (given / "results").is_dir() else given
    own_name = home.resolve().name if home.resolve().parent.name == "experiments" else BASE
    files = {own_name: home / METRICS}
    files |= {path.parents[1].name: path for path in sorted(home.glob(f"experiments/*/{METRICS}"))}
    runs = {}
    for name, path in files.items():
        try:
            runs[name] = read_json(path)
        except FileNotFoundError:
            continue  # A sweep has no base.
        except (OSError, ValueError) as error:
            raise UserError(f"{path}: cannot read it: {error}") from None
    if not runs:
        raise UserError(f"{given}: has no {METRICS}. Run snakemake without a target, which evaluates the models.")
    return score_table(runs)

"""`snakelm.results`: the scores of all runs of a working directory as one DataFrame."""

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from pipeline.config.experiments import BASE
from pipeline.config.scores import StoredScores, read_scores
from pipeline.errors import UserError
from pipeline.store.atomic import read_json

METRICS_FILE = "eval/metrics.json"


def _score_table(runs: Mapping[str, Mapping[str, StoredScores]]) -> pd.DataFrame:
    """The scores come first, and then all else that is stored. Nested keys are dotted: `tasks.hellaswag.score`."""
    rows = [{"run": run, "model": model, **stored} for run, models in runs.items() for model, stored in models.items()]
    frame = pd.json_normalize(rows)
    scores = [name for row in rows for name in read_scores(row)]
    return frame[list(dict.fromkeys(["run", "model", *scores, *frame.columns]))]


def results(folder: str | os.PathLike[str] = ".") -> pd.DataFrame:
    """A row for each scored model of each run. `folder` is a working directory, its `results/`, or an experiment's."""
    given = Path(folder).expanduser()
    home = given / "results" if (given / "results").is_dir() else given
    own_name = home.resolve().name if home.resolve().parent.name == "experiments" else BASE
    files = {own_name: home / METRICS_FILE}
    files |= {path.parents[1].name: path for path in sorted(home.glob(f"experiments/*/{METRICS_FILE}"))}
    runs = {}
    for name, path in files.items():
        try:
            runs[name] = read_json(path)
        except FileNotFoundError:
            continue  # A sweep has no base.
        except (OSError, ValueError) as error:
            raise UserError(f"{path}: cannot read it: {error}") from None
    if not runs:
        raise UserError(f"{given}: has no {METRICS_FILE}. Run snakemake without a target, which evaluates the models.")
    return _score_table(runs)

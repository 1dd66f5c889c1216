"""Orders the runs. Runs that differ only in their seed form one group, which is ranked by its mean."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.config.metrics import Metric
from pipeline.config.scores import Score, main_score, read_scores
from pipeline.config.training_stages import STAGES, is_chat_stage
from pipeline.errors import UserError
from pipeline.report.runs import Run


@dataclass(frozen=True)
class SeedGroup:
    runs: list[Run]
    scores: list[Score]
    """Each run's score in the metric of the ranking."""

    @property
    def name(self) -> str:
        name = self.runs[0].name
        if len(self.runs) == 1:
            return name
        return "_".join(part for part in name.split("_") if not part.startswith("seed-")) or "base"

    @property
    def mean(self) -> float:
        return statistics.fmean(score.value for score in self.scores)

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds."""
        return statistics.stdev(score.value for score in self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Ranking:
    stage: str | None
    """The stage whose main metric ranks the runs. None if they have no such metric in common."""
    groups: list[SeedGroup]
    """The best first."""

    @property
    def metric(self) -> Metric:
        return self.groups[0].scores[0].metric

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]


class _Criterion(NamedTuple):
    stage: str | None
    scores: dict[str, Score]
    """By the name of the run."""


def _grouped(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        others = {key: value for key, value in run.settings.items() if key != "seed"}
        groups.setdefault(json.dumps(others) if "seed" in run.settings else run.name, []).append(run)
    return list(groups.values())


def _criteria(runs: Sequence[Run]) -> Iterator[_Criterion]:
    """The scores that all runs have: each stage's main metric, and then any other score of their final models."""
    for stage in STAGES:
        # Fine-tuning is judged by the final model. A base model is judged before any fine-tuning changes it.
        models = {run.name: run.final if is_chat_stage(stage) else run.scores.get(stage, {}) for run in runs}
        scores = {name: score for name, stored in models.items() if (score := main_score(stored, stage))}
        if len(scores) == len(runs) and len({score.metric for score in scores.values()}) == 1:
            yield _Criterion(stage, scores)
    finals = {run.name: read_scores(run.final) for run in runs}
    for metric in finals[runs[0].name]:
        if all(metric in scores for scores in finals.values()):
            yield _Criterion(None, {name: scores[metric] for name, scores in finals.items()})


def rank(runs: Sequence[Run]) -> Ranking:
    """Ranks by the main metric of the first stage in which the groups differ. Earlier stages would give a tie."""
    finished = [run for run in runs if not run.failure]
    groups = _grouped(finished)
    criteria = list(_criteria(finished))
    if not criteria:
        raise UserError("the experiments have no score in common to rank them by. Give them the same data.validation.")

    def groups_differ(criterion: _Criterion) -> bool:
        stage = criterion.stage
        return stage is not None and len({frozenset(run.keys(stage) for run in group) for group in groups}) > 1

    stage, scores = next(filter(groups_differ, criteria), criteria[0])
    scored = [SeedGroup(group, [scores[run.name] for run in group]) for group in groups]
    higher_is_better = scored[0].scores[0].metric.higher_is_better
    return Ranking(stage, sorted(scored, key=lambda group: group.mean, reverse=higher_is_better))

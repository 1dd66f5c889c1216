"""Orders the runs. Those that differ only in their seed form one group, which is ranked by its mean."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.measures import Estimate, estimate
from pipeline.report.runs import Run


@dataclass(frozen=True)
class RankingMetric:
    key: str
    label: str
    stage: str | None
    """Whose score counts. None is the last stage's."""
    sign: int = 1
    """−1 where higher is better."""

    def estimate(self, run: Run) -> Estimate | None:
        scores = run.scores.get(self.stage, {}) if self.stage else run.final
        return estimate(scores, self.key) if self.key in scores else None

    def of(self, run: Run) -> float | None:
        found = self.estimate(run)
        return found.value if found else None


BITS_PER_BYTE = RankingMetric("bits_per_byte", "bits per byte", "pretrain")
CHAT_LOSS = RankingMetric("chat_loss", "chat loss", None)
TOKEN_LOSS = RankingMetric("loss", "nats per token", None)
PREFERENCE = RankingMetric("preference_accuracy", "preference accuracy", None, -1)
REWARD = RankingMetric("reward", "reward", None, -1)


@dataclass(frozen=True)
class SeedGroup:
    runs: list[Run]
    values: list[float]

    @property
    def name(self) -> str:
        name = self.runs[0].name
        if len(self.runs) == 1:
            return name
        return "_".join(part for part in name.split("_") if not part.startswith("seed-")) or "base"

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Ranking:
    measure: RankingMetric
    groups: list[SeedGroup]
    """The best first."""

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs]


def _grouped(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        others = {key: value for key, value in run.settings.items() if key != "seed"}
        groups.setdefault(json.dumps(others) if "seed" in run.settings else run.name, []).append(run)
    return list(groups.values())


def rank(runs: Sequence[Run]) -> Ranking:
    """By the first stage in which the groups differ: runs that share their pretraining tie in its score."""
    groups = _grouped([run for run in runs if not run.failure])
    measures = {"pretrain": BITS_PER_BYTE, "sft": CHAT_LOSS, "dpo": PREFERENCE, "rl": REWARD}
    known = {stage: one for stage, one in measures.items() if all(one.of(run) is not None for g in groups for run in g)}
    has_bits = all("bits_per_byte" in run.final for group in groups for run in group)
    known = known or {"": RankingMetric("bits_per_byte", "bits per byte", None) if has_bits else TOKEN_LOSS}

    def differs(stage: str) -> bool:
        return len({frozenset(run.keys(stage) for run in group) for group in groups}) > 1

    measure = known[next(filter(differs, known), next(iter(known)))]
    scored = [SeedGroup(group, [measure.of(run) or 0.0 for run in group]) for group in groups]
    return Ranking(measure, sorted(scored, key=lambda group: measure.sign * group.mean))

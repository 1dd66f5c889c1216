"""How a score is stored in `eval/metrics.json`, read back, compared and written as text.

Under a model, the score `exact_match` is stored as:

    "exact_match": 0.83,
    "exact_match_standard_error": 0.007,
    "chats_answered": 500,
    "chats_answered_out_of": 3080,
    "measured_on": {"exact_match": "5d41402abc4b2a76"},
    "baselines": {"commonest_answer": 0.013}

Files of earlier releases lack the hashes, and some errors and counts. Their scores are shown with what they have.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.config.metrics import ANSWERS, METRICS, Baseline, Metric, OutputKind
from pipeline.config.training_stages import TRAINING_STAGES, is_chat_stage

ERROR_SUFFIX = "_standard_error"
TOTAL_SUFFIX = "_out_of"
BENCHMARK_ITEMS = OutputKind("tasks", "items", "item")

StoredScores = Mapping[str, Any]
"""What `metrics.json` holds under one model."""


@dataclass(frozen=True)
class Score:
    metric: Metric
    value: float
    standard_error: float | None = None
    """None where only one item was scored."""
    count: int | None = None
    total: int | None = None
    """The size of the whole set, where only a sample of it was scored."""
    measured_on: str | None = None
    """A hash of the items that were scored, and of the settings that change what the score means."""
    baselines: Mapping[Baseline, float] = field(default_factory=dict)
    is_test: bool = False
    """Whether its items are test chats, which chose nothing."""

    def compares_with(self, other: "Score") -> bool:
        """The one rule for comparing scores. A score without a hash compares with no other."""
        return self.measured_on is not None and self.measured_on == other.measured_on

    @property
    def figure(self) -> str:
        """Such as `0.830`."""
        return self.metric.formatted(self.value)

    @property
    def with_error(self) -> str:
        """Such as `0.830 ± 0.007`."""
        if self.standard_error is None:
            return self.figure
        return f"{self.figure} ± {self.metric.formatted(self.standard_error)}"

    def on_items(self, adjective: str = "") -> str:
        """Such as ` on 500 of 2,000 held-out chats`. It is empty where the count is unknown."""
        if self.count is None:
            return ""
        total = self.total or self.count
        number = f"{self.count:,} of {total:,}" if total > self.count else f"{total:,}"
        noun = self.metric.outputs.noun + ("" if total == 1 else "s")
        return " ".join(filter(None, (" on", number, "test" if self.is_test else adjective, noun)))

    def __str__(self) -> str:
        return self.with_error + self.on_items()

    @property
    def described(self) -> str:
        """As the terminal prints it: `exact match 83% ± 0.7% on 500 chats (commonest answer: 1.3%)`."""
        text = f"{self.metric.title} {self}"
        if not self.baselines:
            return text
        baseline, value = next(iter(self.baselines.items()))
        return f"{text} ({baseline.name.replace('_', ' ')}: {self.metric.formatted(value)})"


def _part(metric: Metric, part: str) -> Metric:
    """One score of a metric that has several, such as `pass@4` or `rewards.exact`."""
    name = metric.name.format(part) if "{}" in metric.name else f"{metric.name}.{part}"
    return replace(metric, name=name, title=metric.title.format(part))


def store_score(
    stored: dict[str, Any], metric: Metric, part: str | None, value: float, error: float | None, measured_on: str
) -> None:
    """Adds a score to a model's entry. Its count is stored apart, since several metrics share it."""
    name = metric.name if part is None else _part(metric, part).name
    stored.setdefault("measured_on", {})[name] = measured_on
    for suffix, number in (("", value), (ERROR_SUFFIX, error)):
        if part is None or "{}" in metric.name:
            stored[name + suffix] = number
        else:
            stored.setdefault(metric.name + suffix, {})[part] = number


def _stored_values(stored: StoredScores, metric: Metric) -> Iterator[tuple[Metric, float, float | None]]:
    """Each score of the metric, with its value and its standard error."""
    if "{}" in metric.name:
        pattern = re.compile("(.+)".join(map(re.escape, metric.name.split("{}"))))
        for key, value in stored.items():
            if (match := pattern.fullmatch(key)) and not key.endswith(ERROR_SUFFIX):
                yield _part(metric, match[1]), value, stored.get(key + ERROR_SUFFIX)
    elif isinstance(stored.get(metric.name), dict):
        for part, value in stored[metric.name].items():
            yield _part(metric, part), value, stored.get(metric.name + ERROR_SUFFIX, {}).get(part)
    elif metric.name in stored:
        yield metric, stored[metric.name], stored.get(metric.name + ERROR_SUFFIX)


def read_scores(stored: StoredScores) -> dict[str, Score]:
    """All scores of a model but its benchmarks, by name and in the order of the table."""
    baselines = stored.get("baselines", {})
    scores = {}
    for entry in METRICS.values():
        count_key = entry.outputs.count_key
        for metric, value, error in _stored_values(stored, entry):
            scores[metric.name] = Score(
                metric,
                value,
                error,
                count=stored.get(count_key),
                total=stored.get(count_key + TOTAL_SUFFIX),
                measured_on=stored.get("measured_on", {}).get(metric.name),
                is_test=entry.outputs == ANSWERS and stored.get("answered") == "test",
                baselines={one: baselines[one.name] for one in metric.baselines if one.name in baselines},
            )
    return scores


def shown_scores(stored: StoredScores) -> list[Score]:
    """Without the fallbacks that are not needed, and those that another score hides."""
    scores = read_scores(stored)
    return [
        score
        for score in scores.values()
        if scores.keys().isdisjoint((score.metric.fallback_for, *score.metric.hidden_by))
    ]


def main_score(stored: StoredScores, stage: str) -> Score | None:
    """The score of a training stage's main metric, or of that metric's fallback."""
    name = TRAINING_STAGES[stage].main_metric
    return next(
        (score for score in shown_scores(stored) if name in (score.metric.name, score.metric.fallback_for)), None
    )


def headline_scores(stored: StoredScores, model: str) -> list[Score]:
    """The scores that sum a model up: its stage's main metric, the others on that stage's data, and then the rest.

    `model` is a key of `metrics.json`, such as `sft`, `sft/ckpt_60` or `start`.
    """
    scores = shown_scores(stored)
    stage = TRAINING_STAGES.get(model.partition("/")[0])
    if stage is None:
        return [score for score in scores if score.metric.headline]
    main = METRICS[stage.main_metric]
    first = [score for score in scores if score.metric == main]
    others = [score for score in scores if score.metric.headline and score.metric != main]
    on_own_data = [score for score in others if score.metric.outputs.role == main.outputs.role]
    # A base model is not judged by its answers.
    on_other_data = [score for score in others if score not in on_own_data] if is_chat_stage(model) else []
    return first + on_own_data + on_other_data


def task_score(name: str, task: Mapping[str, Any]) -> Score:
    """The score of a benchmark, from its entry under `tasks`."""
    title = f"{name} {task['metric']}"
    is_loss = task["metric"].partition(",")[0].endswith(("perplexity", "bits_per_byte"))
    metric = Metric(title, title, BENCHMARK_ITEMS, None, higher_is_better=not is_loss)
    return Score(metric, task["score"], task["stderr"], task["items"], task.get("all_items"), task.get("measured_on"))


def prompt_format(task: Mapping[str, Any]) -> str:
    """How a benchmark's items were given to the model."""
    return "chat template" if task.get("chat_template") else "plain text"

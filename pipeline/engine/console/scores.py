"""The lines of scores in the terminal's summary, each compared with the last run's where that is possible."""

from pipeline.config.scores import Score, headline_scores, prompt_format, task_score
from pipeline.store.atomic import read_json_or_empty
from pipeline.store.entries import Entry


def _comparison(score: Score, earlier: Score) -> str:
    if not score.compares_with(earlier):
        return "not comparable with the last run"
    if score.figure == earlier.figure:
        return "as in the last run"
    verdict = "better" if score.metric.is_better(score.value, earlier.value) else "worse"
    return f"{verdict} than the last run's {earlier.figure}"


class Evaluation:
    """The `metrics.json` of one entry of the store."""

    def __init__(self, entry: Entry) -> None:
        self._models = read_json_or_empty(entry.out / "metrics.json")

    def _described(self, model: str) -> list[tuple[Score, str]]:
        stored = self._models.get(model, {})
        scores = [(score, score.described) for score in headline_scores(stored, model)]
        for name, task in stored.get("tasks", {}).items():
            score = task_score(name, task)
            scores.append((score, f"{score.described} ({prompt_format(task)})"))
        return scores

    def has_labels_or_json(self) -> bool:
        return any("calibration_error" in stored for stored in self._models.values())

    def answered_validation_chats(self) -> bool:
        return any(stored.get("answered") == "validation" for stored in self._models.values())

    def scores_against(self, earlier: "Evaluation | None", model: str) -> list[str]:
        """One line for each score of the model, starting with its stage's main metric."""
        before = {score.metric: score for score, _ in earlier._described(model)} if earlier else {}
        return [
            f"{text}, {_comparison(score, before[score.metric])}" if score.metric in before else text
            for score, text in self._described(model)
        ]

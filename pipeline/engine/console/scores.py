"""The main scores of an evaluation, beside those of an earlier one where the two were measured alike."""

from dataclasses import dataclass, replace
from typing import Any

from pipeline.config.measures import PERCENT, Estimate, estimate, prompt_format, task_estimate, written
from pipeline.store.atomic import read_note
from pipeline.store.entries import Entry


@dataclass(frozen=True)
class Measure:
    name: str
    layout: str
    lower_is_better: bool = False
    data: tuple[str, ...] = ()
    """The evaluation's edges to the data that it is measured on."""
    files: tuple[str, ...] = ("",)
    """How the names of the files that it reads there begin."""
    conditions: tuple[str, ...] = ()
    """Keys beside the score that must be equal too."""
    baseline: str = ""
    """The key of the one to show beside it."""


TEXT = ("documents", "validation", "tokens")
BITS_PER_BYTE = Measure("bits per byte", ".3f", True, TEXT, conditions=("bytes", "seq_len"), baseline="xz")
TOKEN_LOSS = Measure("loss", ".3f", True, TEXT, conditions=("tokens", "seq_len"))
OF_TUNING = {
    "reward": Measure(
        "reward", ".3f", data=("problems",), files=("val",), conditions=("problems", "problems_out_of", "reward_id")
    ),
    "preference_accuracy": Measure("preference accuracy", PERCENT, data=("pairs",), files=("val",)),
    "exact_match": Measure(
        "exact match",
        PERCENT,
        data=("chats",),
        files=("val.jsonl", "style"),
        conditions=("chats_answered", "chats_answered_out_of"),
        baseline="commonest_answer",
    ),
    # A loss per token compares only under one tokenizer, which the token files imply.
    "chat_loss": Measure("chat loss", ".3f", True, ("chats",), files=("val",)),
}
TASK_CONDITIONS = ("metric", "items", "all_items", "shots", "version")


@dataclass(frozen=True)
class Score:
    measure: Measure
    estimate: Estimate
    basis: Any
    """What it was measured on, and how."""
    note: str = ""
    """Its baseline, or how its items were put to the model."""
    earlier: "Score | None" = None

    @property
    def figure(self) -> str:
        return written(self.estimate.value, self.measure.layout)

    @property
    def change(self) -> str:
        if not (earlier := self.earlier):
            return ""
        if earlier.basis != self.basis:
            return "not comparable with the last run"
        if earlier.figure == self.figure:
            return "as in the last run"
        is_better = (self.estimate.value < earlier.estimate.value) == self.measure.lower_is_better
        return f"{'better' if is_better else 'worse'} than the last run's {earlier.figure}"

    def __str__(self) -> str:
        text = f"{self.measure.name} {self.estimate.text(self.measure.layout)}"
        if self.note:
            text += f" ({self.note})"
        return f"{text}, {self.change}" if self.change else text


def _baseline(measure: Measure, scores: dict[str, Any]) -> str:
    value = scores.get("baselines", {}).get(measure.baseline)
    return "" if value is None else f"{measure.baseline.replace('_', ' ')}: {written(value, measure.layout)}"


class Evaluation:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._metrics = read_note(entry.out / "metrics.json")

    @staticmethod
    def _inputs(entry: Entry, edges: tuple[str, ...]) -> list[tuple[Entry, str]]:
        job = entry.job()
        refs = [ref for name, ref in job.inputs.items() if name.partition("/")[0] in edges] if job else []
        return [(Entry.of(entry.folder.parents[1], ref), ref.part) for ref in refs]

    def _data(self, entry: Entry, measure: Measure) -> list[str]:
        """The hashes of its files."""
        return [
            digest
            for source, part in self._inputs(entry, measure.data)
            for name, digest in sorted(read_note(source.manifest_file).get("outputs", {}).items())
            if name.startswith(part) and name.startswith(measure.files)
        ]

    def _of_tasks(self, tasks: dict[str, dict[str, Any]]) -> list[Score]:
        scores = []
        for name, task in tasks.items():
            is_a_loss = task["metric"].partition(",")[0].endswith(("perplexity", "bits_per_byte"))
            measure = Measure(f"{name} {task['metric']}", ".3f", is_a_loss, ("items",))
            items = [self._data(benchmark, measure) for benchmark, _ in self._inputs(self._entry, ("tasks",))[:1]]
            # Before `sampled` was recorded, a limit took the first items.
            basis = [items, prompt_format(task), bool(task.get("sampled")), *map(task.get, TASK_CONDITIONS)]
            scores.append(Score(measure, task_estimate(task), basis, prompt_format(task)))
        return scores

    def scores(self, model: str) -> list[Score]:
        """The most telling first. A model that was only pretrained is not judged by its answers."""
        found = self._metrics.get(model, {})
        measures = {} if model == "pretrain" else dict(OF_TUNING)
        if model != "dpo":
            measures.pop("preference_accuracy", None)
        measures |= {"bits_per_byte": BITS_PER_BYTE} if "bits_per_byte" in found else {"loss": TOKEN_LOSS}
        scores = [
            Score(
                measure,
                estimate(found, key),
                [self._data(self._entry, measure), *map(found.get, measure.conditions)],
                _baseline(measure, found),
            )
            for key, measure in measures.items()
            if key in found
        ]
        return scores + self._of_tasks(found.get("tasks", {}))

    def scores_against(self, earlier: "Evaluation | None", model: str) -> list[Score]:
        before = {score.measure: score for score in earlier.scores(model)} if earlier else {}
        return [replace(score, earlier=before.get(score.measure)) for score in self.scores(model)]

"""Finds a score's standard error and count in `eval/metrics.json`, and writes the three alike everywhere.

The error of `exact_match` stands under `exact_match_standard_error`, and so on. Older files lack most errors and some
counts, and a score is then shown with what there is.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

KEYED = False

PERCENT = ".1%"
ERROR_SUFFIX = "_standard_error"

_COUNTS = {
    "bits_per_byte": ("documents", "document"),
    "loss": ("tokens", "token"),
    "chat_loss": ("chats", "chat"),
    "exact_match": ("chats_answered", "chat"),
    "token_f1": ("chats_answered", "chat"),
    "answers_ended": ("chats_answered", "chat"),
    "preference_accuracy": ("pairs", "pair"),
    "chosen_likelier": ("pairs", "pair"),
    "reward": ("problems", "problem"),
    "pass": ("problems_sampled", "problem"),
}
"""For each score, the key of its count and what is counted. `pass` stands for every pass@k."""


def written(value: float, layout: str) -> str:
    return format(value, layout).replace(".0%", "%")


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float | None
    """The standard error. One item has none."""
    count: int | None
    noun: str
    total: int | None = None
    """The size of the whole set, where only a sample of it was scored."""

    def figure(self, layout: str = ".3f") -> str:
        """Such as `0.830 ± 0.007`."""
        error = "" if self.error is None else f" ± {written(self.error, layout)}"
        return written(self.value, layout) + error

    def extent(self, kind: str = "") -> str:
        """Such as ` on 500 of 2,000 held-out chats`, where `kind` is `held-out`."""
        if self.count is None:
            return ""
        total = self.total or self.count
        number = f"{self.count:,} of {total:,}" if total > self.count else f"{total:,}"
        return " ".join(filter(None, (" on", number, kind, self.noun + "s" * (total != 1))))

    def text(self, layout: str = ".3f") -> str:
        return self.figure(layout) + self.extent()


def estimate(scores: Mapping[str, Any], key: str) -> Estimate:
    """Of one model's scores."""
    count, noun = _COUNTS[key.partition("@")[0]]
    return Estimate(scores[key], scores.get(key + ERROR_SUFFIX), scores.get(count), noun, scores.get(f"{count}_out_of"))


def task_estimate(task: Mapping[str, Any]) -> Estimate:
    return Estimate(task["score"], task["stderr"], task["items"], "item", task.get("all_items"))


def prompt_format(task: Mapping[str, Any]) -> str:
    """How a benchmark's items were put to the model."""
    return "chat template" if task.get("chat_template") else "plain text"

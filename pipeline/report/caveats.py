"""Warnings about one model's scores. The terminal and the report both show them."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.config.scores import shown_scores

MUCH_FORGOTTEN = 0.1
"""A relative rise of the loss on general text."""
MANY_UNENDED = 0.2
MANY_PAST_TRAINED = 0.1
MAX_NAMED = 5


def _counted(tasks: Mapping[str, Mapping[str, Any]], key: str, min_share: float = 0.0) -> str:
    """Lists the tasks in which `key` counts more than `min_share` of the items. A group is listed for its tasks."""
    members = {member for own in tasks.values() for member in own.get("members", ())}
    counts = [
        f"{own[key]:,} of {own['items']:,} in {name}"
        for name, own in tasks.items()
        if own.get(key, 0) > min_share * own["items"] and name not in members
    ]
    more = [f"some in {len(counts) - MAX_NAMED} more tasks"] if len(counts) > MAX_NAMED else []
    return ", ".join(counts[:MAX_NAMED] + more)


def of_benchmarks(scores: Mapping[str, Any]) -> Iterator[str]:
    tasks = scores.get("tasks", {})
    lengths: Mapping[str, Any] = next(iter(tasks.values()), {})
    if cut := _counted(tasks, "cut"):
        has_shots = any(own.get("cut") and own.get("shots") for own in tasks.values())
        yield (
            f"Benchmark items were cut to fit {lengths['seq_len']:,} tokens: {cut}. Their scores cannot be compared "
            f"with scores on whole items.{' A lower eval.shots makes the prompts shorter.' if has_shots else ''}"
        )
    if past := _counted(tasks, "past_trained", MANY_PAST_TRAINED):
        yield (
            f"Benchmark items ran past the {lengths['trained_len']:,} tokens of a training sequence: {past}. "
            "It may do worse on those than a model that was trained on longer sequences."
        )
    if unended := _counted(tasks, "unended", MANY_UNENDED):
        yield (
            f"Answers to benchmark questions did not end within their limit: {unended}. If the model needs more room "
            "to reach its answer, raise eval.max_tokens. That applies only to your own files."
        )


def of_tuning(stage: str, scores: Mapping[str, Any], *, has_init: bool = False) -> Iterator[str]:
    """Warnings about a fine-tuned model.

    Forgetting is a warning only if the run started from an `init` model. A model that was pretrained in this run was
    made for this fine-tuning, and less fine-tuning would only make it worse at its task.
    """
    forgetting = scores.get("forgetting", {})
    rise = forgetting.get("rise", 0)
    own_rise = min(rise, forgetting.get("rise_in_stage", rise))  # An earlier stage may be to blame.
    if has_init and own_rise > MUCH_FORGOTTEN:
        yield (
            f"The model shows forgetting: its loss on general text is {rise:.0%} higher than before fine-tuning. "
            f"If it must do more than this task, a lower {stage}.lr or fewer steps would forget less."
        )
    for score in shown_scores(scores):
        for baseline, value in score.baselines.items():
            if baseline.is_rival and score.metric.is_better(value, score.value):
                figure = score.metric.formatted(value)
                verdict = f"a better {score.metric.title} than the model: {figure} against {score.figure}"
                if figure == score.figure:
                    verdict = f"the same {score.metric.title} as the model: {figure}"
                yield f"{baseline.heading} has {verdict}. {baseline.warning}"
    answered = scores.get("chats_answered", 0)
    if (unended := round((1 - scores.get("answers_ended", 1)) * answered)) > MANY_UNENDED * answered:
        yield (
            f"{unended:,} of {answered:,} answers to held-out chats did not end within their limit. Some are in "
            "eval/samples.json. If they ramble, train for more steps or on more chats. If they are only long, raise "
            "eval.max_tokens."
        )

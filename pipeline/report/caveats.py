"""What is amiss in one model's scores, in words for the terminal and the report alike."""

from collections.abc import Iterator, Mapping
from typing import Any

MUCH_FORGOTTEN = 0.1
"""A rise of the loss on general text, as a share of it."""
MANY_UNENDED = 0.2
MOST_NAMED = 5


def _counted(tasks: Mapping[str, Mapping[str, Any]], key: str) -> str:
    """A group stands for its tasks."""
    members = {member for own in tasks.values() for member in own.get("members", ())}
    counts = [
        f"{own[key]:,} of {own['items']:,} in {name}"
        for name, own in tasks.items()
        if own.get(key) and name not in members
    ]
    more = [f"those of {len(counts) - MOST_NAMED} more tasks"] if len(counts) > MOST_NAMED else []
    return ", ".join(counts[:MOST_NAMED] + more)


def of_benchmarks(scores: Mapping[str, Any]) -> Iterator[str]:
    tasks = scores.get("tasks", {})
    lengths: Mapping[str, Any] = next(iter(tasks.values()), {})
    if cut := _counted(tasks, "cut"):
        yield (
            f"Benchmark items were cut to fit {lengths['seq_len']:,} tokens: {cut}. "
            "Those scores don't compare with ones on whole items. Fewer eval.shots make prompts shorter."
        )
    if past := _counted(tasks, "past_trained"):
        yield (
            f"Benchmark items ran past the {lengths['trained_len']:,} tokens of the model's pretraining rows: {past}. "
            f"It may do much worse there. eval.task_seq_len: {lengths['trained_len']} cuts them instead."
        )


def of_tuning(stage: str, scores: Mapping[str, Any]) -> Iterator[str]:
    """For the model of a stage that trains on chats."""
    forgetting = scores.get("forgetting", {})
    rise = forgetting.get("rise", 0)
    if min(rise, forgetting.get("rise_in_stage", rise)) > MUCH_FORGOTTEN:  # Else an earlier stage is to blame.
        yield (
            f"The model has forgotten much: its loss on general text is {rise:.0%} higher than before fine-tuning. "
            f"A lower {stage}.lr or fewer steps would keep more."
        )
    answered = scores.get("chats_answered", 0)
    if (unended := round((1 - scores.get("answers_ended", 1)) * answered)) > MANY_UNENDED * answered:
        yield (
            f"{unended:,} of {answered:,} answers to held-out chats did not end within their limit. Some are in "
            "eval/samples.json. If they ramble, train for more steps or on more chats. If they are only long, raise "
            "eval.max_tokens."
        )

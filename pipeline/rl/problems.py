"""A problem for reinforcement learning: a prompt with its expected answer, as stored in `results/problems`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.schemas.problems import split_answer
from pipeline.errors import UserError
from pipeline.tokenization.chat import Chat

MOST_DROPPED = 0.2
Faults = dict[str, list[str]]
"""For each reason why problems cannot be used, the file and line of each such problem."""


@dataclass(frozen=True)
class Problem:
    origin: str
    """Its file and line."""
    chat: Chat
    """The messages before the answer."""
    expected: str | None
    record: dict[str, Any]
    """All its columns, as they are in the user's file."""
    also_right: tuple[str, ...] = ()

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Problem":
        return cls(stored["origin"], *split_answer(stored), stored["record"], tuple(stored.get("also_right", ())))

    @property
    def accepted(self) -> tuple[str, ...]:
        return () if self.expected is None else (self.expected, *self.also_right)

    @property
    def prompt(self) -> str:
        """The user's last message."""
        return next((one["content"] for one in reversed(self.chat["messages"]) if one["role"] == "user"), "")


def read_problems(path: Path) -> Iterator[Problem]:
    with path.open("rb") as file:
        yield from (Problem.of(json.loads(line)) for line in file)


def describe_faults(faults: Faults, kept: int, side: str, most: float = MOST_DROPPED) -> list[str]:
    """A sentence for each kind of fault. It raises if no problem is left, or more than the share `most` is dropped."""
    total = kept + sum(map(len, faults.values()))
    lines = [
        f"{origins[0]}: {len(origins):,} of {total:,} {side} problems are {fault}, starting with this one."
        for fault, origins in faults.items()
    ]
    if not kept or total - kept > most * total:
        found = " ".join(lines) or f"data.problems: no {side} problem is left. Add problems with other prompts."
        remedy = " Name the columns, as in columns: {answer: label}, or change rl.reward or rl.seq_len." * bool(lines)
        raise UserError(found + remedy)
    return lines

"""The files of `results/problems`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.shapes.problems import split_answer
from pipeline.tokenization.chat import Chat


@dataclass(frozen=True)
class Problem:
    origin: str
    """Its file and line."""
    chat: Chat
    """Up to the answer."""
    expected: str | None
    record: dict[str, Any]
    """All its columns, as they are in the user's file."""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Problem":
        return cls(stored["origin"], *split_answer(stored), stored["record"])

    @property
    def prompt(self) -> str:
        """The user's last message."""
        return next((one["content"] for one in reversed(self.chat["messages"]) if one["role"] == "user"), "")


def read_problems(path: Path) -> Iterator[Problem]:
    with path.open("rb") as file:
        yield from (Problem.of(json.loads(line)) for line in file)


def write_problems(path: Path, stored: Iterable[dict[str, Any]]) -> int:
    """Returns their number."""
    count = 0
    with path.open("w", encoding="utf-8") as file:
        for count, problem in enumerate(stored, 1):  # noqa: B007
            file.write(json.dumps(problem, ensure_ascii=False) + "\n")
    return count

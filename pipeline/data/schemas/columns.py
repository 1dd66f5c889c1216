"""Finds the column of each part of an example: the one that `columns:` names, or else one with a standard name."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.config.base import suggestion
from pipeline.data.schemas.content import joined, read_content, text_of
from pipeline.data.schemas.fields import Fields, normalize_key
from pipeline.data.schemas.messages import REASONING_KEYS, TOOL_KEYS
from pipeline.errors import MalformedError

STANDARD_COLUMNS = {
    "text": ("text", "content", "document", "body", "story", "article", "raw_content"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "answer": ("answer", "response", "output", "completion", "answers", "solution", "target"),
    "system": ("system", "system_prompt", "systeminstruction", "system_instruction"),
    "context": ("context", "passage", "paragraph"),
    "reasoning": REASONING_KEYS,
    "tools": TOOL_KEYS,
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_messages"),
    "choices": ("choices", "options", "endings"),
}
KNOWN_COLUMNS = {name for names in STANDARD_COLUMNS.values() for name in names}
# Beside a `question`, these columns hold its context. Beside another kind of prompt, they could be the answer.
CONTEXTS_OF_A_QUESTION = (*STANDARD_COLUMNS["context"], "body", "story", "article", "scenario", "background")
ColumnMap = Mapping[str, tuple[str, ...]]
"""For each part of an example, such as `prompt`, the columns that hold it."""


class UnknownSchemaError(Exception):
    """A file's first record fits no schema, or several. `on_error` cannot skip this."""

    def __init__(self, problem: str, proposal: Mapping[str, str] | None = None, *, ambiguous: bool = False) -> None:
        super().__init__(problem)
        self.proposal = proposal or {}
        """A column for each part, with which the file could be read."""
        self.ambiguous = ambiguous
        """Whether some of the record's columns are known."""


def columns_line(columns: Mapping[str, Any]) -> str:
    """Spells a `columns:` setting as YAML, for the user to paste into a source."""

    def spelled(value: Any) -> str:
        if not isinstance(value, str):
            return spelled(value[0]) if len(value) == 1 else f"[{', '.join(map(spelled, value))}]"
        is_plain = re.fullmatch(r"[A-Za-z_][\w.]*", value) and not re.fullmatch(
            r"(?i)y|n|yes|no|on|off|true|false|null", value
        )
        return value if is_plain else json.dumps(value, ensure_ascii=False)

    return f"columns: {{{', '.join(f'{part}: {spelled(value)}' for part, value in columns.items())}}}"


@dataclass(frozen=True)
class Conventions:
    """How a file writes its answers. A single record cannot tell this."""

    is_table: bool = False
    """Whether all cells are text, so that a list is written out as text."""
    first_choice: int = 0
    """The number of the first choice."""
    numbering_evidence: str | None = None
    """For messages: where the file has an answer that fits only this numbering."""
    answers_are: Literal["index", "text"] | None = None
    """Whether most answers are a choice's index or its text. None if both fit equally well."""


class Row:
    """Gives access to a record by the parts of an example, such as `prompt` and `answer`."""

    __slots__ = ("_unclaimed", "conventions", "fields", "mapped")

    def __init__(
        self,
        fields: Fields,
        mapped: ColumnMap,
        unclaimed_cache: dict[tuple[str, ...], list[str]] | None = None,
        conventions: Conventions | None = None,
    ) -> None:
        """Records with the same keys can share one `unclaimed_cache`."""
        self.fields = fields
        self.mapped = mapped
        self.conventions = conventions or Conventions()
        self._unclaimed = {} if unclaimed_cache is None else unclaimed_cache

    def is_claimed(self, name: str) -> bool:
        """Whether a column is assigned to a part already."""
        return any(normalize_key(column) == name for columns in self.mapped.values() for column in columns)

    def unclaimed(self, names: tuple[str, ...]) -> list[str]:
        """The `names` that the record has as columns, and that are not assigned to a part yet."""
        found = self._unclaimed.get(names)
        if found is None:
            found = self._unclaimed[names] = [
                name for name in names if name in self.fields and not self.is_claimed(name)
            ]
        return found

    def candidates(self, part: str, standard: tuple[str, ...] | None = None) -> list[str]:
        """The column that the source names for this part, or else the unclaimed columns with its standard names."""
        return [self.mapped[part][0]] if part in self.mapped else self.unclaimed(standard or STANDARD_COLUMNS[part])

    def column(self, part: str, standard: tuple[str, ...] | None = None) -> str | None:
        if part in self.mapped:
            return normalize_key(self.mapped[part][0]) if self.mapped[part] else None
        if part == "context" and self.column("prompt") == "question":
            standard = CONTEXTS_OF_A_QUESTION
        names = self._unclaimed.get(standard or STANDARD_COLUMNS[part])
        if names is None:
            names = self.unclaimed(standard or STANDARD_COLUMNS[part])
        return None if not names else names[0] if len(names) == 1 else self.fields.first(names)

    def take_all(self, part: str, standard: tuple[str, ...] | None = None) -> list[Any]:
        """The value of each column of a part, which marks them as used. A missing column gives None."""
        if part in self.mapped:
            return list(map(self.fields.follow, self.mapped[part]))
        column = self.column(part, standard)
        return [self.fields.take(column) if column else None]

    def take(self, part: str, standard: tuple[str, ...] | None = None) -> Any:
        if columns := self.mapped.get(part):
            return self.fields.follow(columns[0])
        return self.fields.take(self.column(part, standard))

    def require(self, *parts: str) -> None:
        for part in parts:
            columns = self.mapped[part]
            if not (self.fields.has(columns[0]) or any(map(self.fields.has, columns))):
                keys = ", ".join(self.fields)
                raise MalformedError(f"has no '{columns[0]}', unlike the file's first record. Its keys are: {keys}")

    def check_mapped(self, *parts: str) -> None:
        """Checks that a file's first record has the columns that the source names for these parts."""
        for columns in filter(None, map(self.mapped.get, parts)):
            if not any(map(self.fields.has, columns)):
                known = [name for names in (*self.mapped.values(), STANDARD_COLUMNS["prompt"]) for name in names]
                problem = f"has no column '{columns[0]}'. {suggestion(columns[0], self.fields)}".rstrip(". ")
                raise UnknownSchemaError(problem, ambiguous=any(map(self.fields.has, known)))

    def text_in(self, value: Any, column: str) -> str:
        if isinstance(value, str):
            return value
        content = read_content(value, self.fields, column, f"'{column}'")
        if content.calls or content.replies or content.reasoning:
            return text_of(value, column)
        return joined(content.texts)

    def text(self, part: str, standard: tuple[str, ...] | None = None) -> str:
        """The text of a part. Several columns are joined as paragraphs."""
        column = self.column(part, standard)
        if column is None:
            return ""
        values = self.take_all(part, standard)
        if len(values) == 1 and isinstance(values[0], str):
            return "" if values[0].isspace() else values[0]
        return paragraphs(*(self.text_in(value, column) for value in values))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(str.strip, texts))

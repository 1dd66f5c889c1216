"""Turns the records of one file into the examples of a role, and notes the keys that it didn't use."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from pipeline.data.records import DroppedError
from pipeline.data.schemas.choices import has_choices, survey_choices
from pipeline.data.schemas.columns import STANDARD_COLUMNS, Conventions, Mapped, Row, UnknownSchemaError, columns_line
from pipeline.data.schemas.detection import CHAT_ROLES, FINDERS, RecordSchema, find_layout, for_role
from pipeline.data.schemas.fields import Fields, all_text, as_json, kind_of, normalize_key
from pipeline.data.schemas.texts import chat_as_text
from pipeline.errors import MalformedError
from pipeline.tokenization.chat import Chat

REMEDIES = {
    "inner": "A key inside a message or another object is used only if you move its text into the content.",
    "reasoning": "data.include_reasoning: true trains the reasoning.",
}
_ID = re.compile(r"(?:^|[._ ])(?:id|uid|uuid|idx|index)$")


class Unused(NamedTuple):
    key: str
    """Its dotted path."""
    value: Any
    kind: str
    """`column`, or one of `REMEDIES`."""


def _as_record(value: Any, role: str) -> dict[str, Any]:
    """A record may be the text itself, a list of texts, or the messages."""
    if isinstance(value, list) and (role in CHAT_ROLES or any(isinstance(item, dict) for item in value)):
        return {"messages": value}
    if role in FINDERS or not isinstance(value, str | list):
        raise MalformedError(f"expected an object, found {kind_of(value)}")
    return {"text": value}


class RecordParser:
    def __init__(self, role: str, mapped: Mapped, *, include_reasoning: bool = False, is_table: bool = False) -> None:
        self._role = role
        self._mapped = for_role(mapped, role)
        self._include_reasoning = include_reasoning
        self._row = Row(Fields({}), {})
        self._keys: tuple[str, ...] = ()
        self._free: dict[tuple[str, ...], list[str]] = {}
        self.layout: RecordSchema | None = None
        self.conventions = Conventions(is_table=is_table)

    def survey(self, values: Iterable[Any]) -> None:
        """Learns how the file names its right choices. Of a file without choices, it takes only the first record."""
        records = (value for value in values if isinstance(value, dict))
        first = next(records, None)
        if first is None or not has_choices(Row(Fields(first), self._mapped)):
            return
        with suppress(UnknownSchemaError):  # Reading the record reports it.
            columns = find_layout(first, self._role, self._mapped).columns
            rows = (Row(Fields(record), columns) for record in itertools.chain([first], records))
            self.conventions = survey_choices(rows, self.conventions)

    def _find(self, record: dict[str, Any]) -> RecordSchema:
        try:
            return find_layout(record, self._role, self._mapped)
        except UnknownSchemaError as error:
            problem = str(error) if str(error).endswith("?") else f"{error}."
            message = f"{problem} Its columns are: {', '.join(record) or '(none)'}."
            if error.proposal:
                spelled = {normalize_key(key): key for key in record}
                proposal = {part: spelled.get(name, name) for part, name in error.proposal.items()}
                line = columns_line({**proposal, **self._mapped})
                message += f" Say which is which in the source, as in:\n  {line}"
            raise UnknownSchemaError(message, error.proposal, ambiguous=error.ambiguous) from None

    def read(self, value: Any, bad_cells: Mapping[str, str] | None = None) -> list[Any]:
        """Texts, chats, pairs or items, by the role. One that is blank is None.

        `bad_cells` has, by column, the reason to drop the record if that column is used.
        """
        record = value if isinstance(value, dict) else _as_record(value, self._role)
        layout = self.layout = self.layout or self._find(record)
        keys = tuple(record)
        if keys != self._keys:
            self._keys = keys
            self._free = {}
        self._row = Row(Fields(record), layout.columns, self._free, self.conventions)
        try:
            examples = list(map(self._for_role, layout.adapter(self._row)))
        except MalformedError:
            self._refuse_used(bad_cells or {})
            raise
        self._refuse_used(bad_cells or {})
        return examples

    def _refuse_used(self, bad_cells: Mapping[str, str]) -> None:
        for column, reason in bad_cells.items():
            if not self._row.fields.is_left(column):
                raise DroppedError(reason) from None

    def _for_role(self, example: Any) -> Any:
        if not isinstance(example, dict) or "messages" not in example:
            return example
        if self._role in FINDERS:
            return example if example["messages"] else None
        return chat_as_text(cast(Chat, example), include_reasoning=self._include_reasoning)

    def text_key(self) -> str | None:
        """Where a record's text is just one of its values, the key of that."""
        columns = self._row.mapped.get("text", ())
        return next(
            (key for key in self._keys if len(columns) == 1 and normalize_key(key) == normalize_key(columns[0])), None
        )

    def has(self, column: str) -> bool:
        """Of the record that was read last."""
        return self._row.fields.has(column)

    def is_all_used(self) -> bool:
        return self._row.fields.is_all_taken()

    def unused(self) -> Iterator[Unused]:
        """Of the record that was read last."""
        for (path, key), value in self._row.fields.unused().items():
            yield Unused(path + key, value, "inner" if path else "column")
        if not self._include_reasoning and "text" not in self._row.mapped:
            yield from (Unused(key, value, "reasoning") for key, value in self._row.fields.reasoning().items())

    def is_dispensable(self, unused: Unused) -> bool:
        """An id, a third answer beside a preference pair, or anything beside a minimal pair, which has no context."""
        name = normalize_key(unused.key)
        if _ID.search(name) or (self.layout and self.layout.shape == "minimal pair"):
            return True
        return self._role == "preferences" and name in STANDARD_COLUMNS["answer"]

    def remedy(self, unused: Unused) -> tuple[int, str]:
        """How much text it has, and the way to use it."""
        size = sum(map(len, all_text(unused.value)))
        if unused.kind in REMEDIES:
            return size, REMEDIES[unused.kind]
        if "text" in self._row.mapped:
            more = {"text": (unused.key, *self._row.mapped["text"])}
        else:
            own = self._mapped.get("context") or filter(None, [self._row.column("context")])
            more = {"context": (unused.key, *own)}
        return size, f"To use a column, give the source {columns_line({**self._mapped, **more})}"


def stored(example: Any) -> str:
    """As a document holds it."""
    return example if isinstance(example, str) else as_json(example) if example else ""

"""Turns the records of one file into the examples of a data role, and reports the keys that it did not use."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from pipeline.data.records import TEXT_SCHEMAS, DroppedError, Record
from pipeline.data.schemas.choices import has_choices, survey_choices
from pipeline.data.schemas.columns import (
    STANDARD_COLUMNS,
    ColumnMap,
    Conventions,
    Row,
    UnknownSchemaError,
    columns_line,
)
from pipeline.data.schemas.detection import MESSAGE_LIST_SCHEMAS, RecordSchema, detect_schema, with_messages_column
from pipeline.data.schemas.fields import Fields, as_json, describe_type, normalize_key, text_length
from pipeline.data.schemas.texts import chat_as_text
from pipeline.errors import MalformedError
from pipeline.tokenization.chat import Chat

REMEDIES = {
    "inner": "A key inside a message or another object is used only if you move its text into the content.",
    "reasoning": "data.include_reasoning: true trains the reasoning.",
}
_ID = re.compile(r"(?:^|[._ ])(?:id|uid|uuid|idx|index)$")


class Unused(NamedTuple):
    """A key that has content and was not used."""

    key: str
    """Its dotted path."""
    value: Any
    kind: str
    """`column`, or one of `REMEDIES`."""


def _as_record(value: Any, target_schema: str) -> dict[str, Any]:
    """Wraps a record that is not an object. It may be a text, a list of texts or a list of messages."""
    if isinstance(value, list) and (
        target_schema in MESSAGE_LIST_SCHEMAS or any(isinstance(item, dict) for item in value)
    ):
        return {"messages": value}
    if target_schema not in TEXT_SCHEMAS or not isinstance(value, str | list):
        raise MalformedError(f"expected an object, found {describe_type(value)}")
    return {"text": value}


class RecordParser:
    def __init__(
        self, target_schema: str, mapped: ColumnMap, *, include_reasoning: bool = False, is_table: bool = False
    ) -> None:
        self._target_schema = target_schema
        self._mapped = with_messages_column(mapped, target_schema)
        self._include_reasoning = include_reasoning
        self._row = Row(Fields({}), {})
        self._keys: tuple[str, ...] = ()
        self._unclaimed: dict[tuple[str, ...], list[str]] = {}
        self.schema: RecordSchema | None = None
        self.conventions = Conventions(is_table=is_table)

    def survey(self, records: Iterable[Record]) -> None:
        """Learns how the file's answers refer to their choices. Without choices, it reads only the first record."""
        objects = (record for record in records if isinstance(record.value, dict))
        first = next(objects, None)
        if first is None or not has_choices(Row(Fields(first.value), self._mapped)):
            return
        with suppress(UnknownSchemaError):  # Reading the record reports it.
            columns = detect_schema(first.value, self._target_schema, self._mapped).columns
            if "answer" not in columns:
                return
            rows = ((one.place_in_file, Row(Fields(one.value), columns)) for one in itertools.chain([first], objects))
            self.conventions = survey_choices(rows, self.conventions)

    def _find(self, record: dict[str, Any]) -> RecordSchema:
        try:
            return detect_schema(record, self._target_schema, self._mapped)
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
        """The record's examples: texts, chats, pairs or benchmark items, depending on the role. A blank one is None.

        If a column in `bad_cells` is used, the record is dropped for the reason given there.
        """
        record = value if isinstance(value, dict) else _as_record(value, self._target_schema)
        schema = self.schema = self.schema or self._find(record)
        keys = tuple(record)
        if keys != self._keys:
            self._keys = keys
            self._unclaimed = {}
        self._row = Row(Fields(record), schema.columns, self._unclaimed, self.conventions)
        try:
            examples = list(map(self._converted, schema.adapter(self._row)))
        except MalformedError:
            self._drop_if_bad_cell_used(bad_cells or {})
            raise
        self._drop_if_bad_cell_used(bad_cells or {})
        return examples

    def _drop_if_bad_cell_used(self, bad_cells: Mapping[str, str]) -> None:
        for column, reason in bad_cells.items():
            if not self._row.fields.is_unused(column):
                raise DroppedError(reason) from None

    def _converted(self, example: Any) -> Any:
        if not isinstance(example, dict) or "messages" not in example:
            return example
        if self._target_schema not in TEXT_SCHEMAS:
            return example if example["messages"] else None
        return chat_as_text(cast(Chat, example), include_reasoning=self._include_reasoning)

    def text_key(self) -> str | None:
        """The key that holds the text, if the text of the last record was just one of its values."""
        columns = self._row.mapped.get("text", ())
        return next(
            (key for key in self._keys if len(columns) == 1 and normalize_key(key) == normalize_key(columns[0])), None
        )

    def has(self, column: str) -> bool:
        """Whether the last record has this column."""
        return self._row.fields.has(column)

    def is_all_used(self) -> bool:
        return self._row.fields.is_all_taken()

    def unused(self) -> Iterator[Unused]:
        """The unused keys of the last record."""
        for (path, key), value in self._row.fields.unused().items():
            yield Unused(path + key, value, "inner" if path else "column")
        if not self._include_reasoning and "text" not in self._row.mapped:
            yield from (Unused(key, value, "reasoning") for key, value in self._row.fields.reasoning().items())

    def is_dispensable(self, unused: Unused) -> bool:
        """Whether a key could not help training: an id, a pair's third answer, or anything beside a minimal pair."""
        name = normalize_key(unused.key)
        if _ID.search(name) or (self.schema and self.schema.name == "minimal pair"):
            return True
        return self._target_schema == "preferences" and name in STANDARD_COLUMNS["answer"]

    def remedy(self, unused: Unused) -> tuple[int, str]:
        """The number of characters under an unused key, and advice on how to use it."""
        size = text_length(unused.value)
        if unused.kind in REMEDIES:
            return size, REMEDIES[unused.kind]
        if "text" in self._row.mapped:
            more = {"text": (unused.key, *self._row.mapped["text"])}
        else:
            own = self._mapped.get("context") or filter(None, [self._row.column("context")])
            more = {"context": (unused.key, *own)}
        return size, f"To use a column, give the source {columns_line({**self._mapped, **more})}"


def serialize(example: Any) -> str:
    """An example as the text of a document. Anything but plain text is stored as JSON."""
    return example if isinstance(example, str) else as_json(example) if example else ""

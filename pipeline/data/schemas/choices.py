"""Reads multiple-choice questions, and questions with several accepted answers."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from pipeline.data.schemas.columns import Conventions, Row
from pipeline.data.schemas.content import text_of
from pipeline.data.schemas.fields import Fields, has_content, parse_structure, parsed
from pipeline.errors import MalformedError

ANSWERS = ("gold", "answerkey", "answer", "label", "target", "answer_idx", "correct_answer", "answers")
INDEX_COLUMNS = ("gold", "label", "answer_idx")
"""In these columns, an answer that could be a choice's index or another choice's text is the index."""
CHOICE_COLUMN_PATTERNS = ("{}", "option_{}", "choice_{}", "option {}")
"""How tables name their columns when each choice has one, as in `option_a`, `option_b`."""
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_FIRST_CHOICE_COLUMNS = tuple(pattern.format("a") for pattern in CHOICE_COLUMN_PATTERNS)


def _without_zero_fraction(text: str) -> str:
    """Removes the `.0` that pandas adds to a whole number. Other text is unchanged."""
    return found[1] if (found := re.fullmatch(r"(-?\d+)\.0+", text)) else text


class MixedNumberingError(Exception):
    """A file's answers count the choices both from 0 and from 1.

    `on_error` cannot skip this. The answers in between fit either way, so some of them would be shifted unnoticed.
    """

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"cannot tell whether the answers count the choices from 0 or from 1: {evidence}. Give the answers as "
            "letters or as the choices' texts. Or, if the file joins two sets of questions, split it into two files."
        )


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]
    are_numbers: bool = False
    """Whether the file stores the choices as numbers, and not as strings."""

    def listed(self) -> str:
        """The choices as the prompt shows them, one on each line."""
        labels = self.labels or itertools.chain(ascii_uppercase, map(str, itertools.count(27)))
        return "\n".join(f"{label}. {text}" for label, text in zip(labels, self.texts, strict=False))

    def describe(self, answer: str) -> str:
        return f"the answer {answer} for {len(self.texts)} choices"

    def by_index(self, word: str, first: int) -> int | None:
        """The index of the choice with this letter, or with this number when counting from `first`."""
        letters = list(ascii_uppercase[: len(self.texts)])
        if word in letters:
            return letters.index(word)
        try:
            index = float(word) - first
        except ValueError:
            return None
        return int(index) if index.is_integer() and 0 <= index < len(self.texts) else None

    def by_text(self, word: str) -> int | None:
        """The index of the choice with this text, or with an equal number."""
        if word in self.texts:
            return self.texts.index(word)
        if not _DECIMAL.fullmatch(word):
            return None
        numbers = [Decimal(text) if _DECIMAL.fullmatch(text) else None for text in self.texts]
        return numbers.index(Decimal(word)) if Decimal(word) in numbers else None

    def _no_such_choice(self, word: str, conventions: Conventions) -> Exception:
        first = conventions.first_choice
        if conventions.answers_are != "text" and self.by_index(word, 1 - first) is not None:
            earlier = conventions.numbering_evidence or f"the earlier ones were read as counting from {first}"
            return MixedNumberingError(f"this record has {self.describe(word)}, but {earlier}")
        return MalformedError(
            f"its answer {word!r} is not the text, the letter or the number (from {first}) of any of its "
            f"{len(self.texts)} choices"
        )

    def index_of(self, answer: Any, column: str, conventions: Conventions) -> int:
        """The index of the correct choice. `answer` may be its label, its number, its letter or its text."""
        word = text_of(answer, f"'{column}'").strip()
        if word in self.labels:
            return self.labels.index(word)
        index = self.by_index(word, conventions.first_choice)
        text = self.by_text(word)
        if index is None and text is None:
            index = self.by_index(word.upper(), conventions.first_choice)
        if index is None:
            if text is None:
                raise self._no_such_choice(word, conventions)
            return text
        if text is None or self.texts[text] == self.texts[index] or conventions.answers_are == "index":
            return index
        if conventions.answers_are == "text":
            return text
        if column in INDEX_COLUMNS:
            return index
        if self.are_numbers:
            return text
        if not isinstance(answer, str):  # A number, beside choices that are text.
            return index
        raise MalformedError(
            f"its answer {word!r} is ambiguous: "
            "it is the index of one choice and the text of another. If it is an index, rename its column to 'gold'"
        )


def _choice_columns(row: Row) -> list[str]:
    if not row.unclaimed(_FIRST_CHOICE_COLUMNS):
        return []
    for pattern in CHOICE_COLUMN_PATTERNS:
        names = list(itertools.takewhile(lambda name: row.unclaimed((name,)), map(pattern.format, ascii_lowercase)))
        if len(names) > 1:
            return names
    return []


def has_choices(row: Row) -> bool:
    return bool(row.column("choices") or _choice_columns(row))


def _labelled(given: Any, owner: Fields, column: str) -> tuple[Any, Any]:
    """Splits the choices into their texts and their labels. The labels are empty if the record has none."""
    if isinstance(given, list) and given and all(isinstance(choice, dict) for choice in given):
        each = [owner.inner(choice, column) for choice in given]
        labels = [choice.take("label") for choice in each]
        return [choice.take("text") for choice in each], labels if all(map(has_content, labels)) else []
    if not isinstance(given, dict):
        return given, []
    if "text" not in given:
        return list(given.values()), list(given)
    both = owner.inner(given, column)
    return both.take("text"), both.take("label") or []


def read_choices(row: Row) -> Choices | None:
    """The record's choices, or None if it has none."""
    if not has_choices(row):
        return None
    column = row.column("choices")
    cells = row.take_all("choices") if column else [row.fields.take(name) for name in _choice_columns(row)]
    if not has_content(cells):
        return None
    if len(cells) > 1:
        while not has_content(cells[-1]):
            cells.pop()
    given = cells if len(cells) > 1 or not column else parse_structure(cells[0], f"'{column}'")
    texts, labels = _labelled(given, row.fields, column or "")
    if given and (not isinstance(texts, list) or len(texts) < 2):
        raise MalformedError(f"'{column or 'A'}' is not a list of at least two choices")
    found = [text_of(choice, "a choice").strip() for choice in texts or ()]
    if not found:
        return None
    are_numbers = all(isinstance(choice, int | float) for choice in texts)
    return Choices(found, [text_of(label, "a label") for label in labels][: len(found)], are_numbers)


def survey_choices(rows: Iterable[tuple[str, Row]], known: Conventions) -> Conventions:
    """Finds what a file's answers mean: the choices' texts, or their indices from 0 or from 1.

    Each row comes with its location. A file is refused if some answers fit only from 0, and others only from 1.
    """
    fits: Counter[int | str] = Counter()
    evidence: dict[int, str] = {}
    for location, row in rows:
        with suppress(MalformedError):  # It is reported when the record is read.
            choices = read_choices(row)
            word = text_of(row.take("answer"), "the answer").strip()
            if not choices or word in choices.labels:
                continue
            is_text = choices.by_text(word) is not None
            bases = [base for base in (0, 1) if choices.by_index(word, base) is not None]
            fits["text"] += is_text
            fits.update(bases)
            if len(bases) == 1 and not is_text:
                evidence.setdefault(bases[0], f"{location} has {choices.describe(word)}")
    if len(evidence) == 2:
        raise MixedNumberingError(f"{evidence[0]}, but {evidence[1]}")
    first = int(fits[1] > fits[0] and fits[1] >= fits["text"])
    found = replace(known, first_choice=first, numbering_evidence=evidence.get(first))
    if fits["text"] == fits[first]:
        return found
    return replace(found, answers_are="text" if fits["text"] > fits[first] else "index")


def _spellings(answer: Any, column: str) -> list[str]:
    """The accepted spellings of an answer: the file's own, and also 145 for 145.0, or 0.00001 for 1e-05."""
    text = text_of(answer, f"'{column}'")
    if isinstance(answer, float) and _DECIMAL.fullmatch(text):
        return [_without_zero_fraction(f"{Decimal(text):f}"), text]
    return [text, _without_zero_fraction(text)]


def has_aliases(value: Any) -> bool:
    """Whether an answer has TriviaQA's form."""
    return isinstance(value, dict) and "value" in value and "aliases" in value


def _is_span(value: Any, column: str) -> bool:
    """Whether an answer has SQuAD's form. Any other object with a `text` key is itself the answer."""
    if not isinstance(value, dict) or "text" not in value:
        return False
    return column.endswith("answers") or "answer_start" in value or len(value) == 1


def accepted_answers(value: Any, owner: Fields, column: str, *, is_table: bool = False) -> list[str]:
    """Every accepted answer in a value: a single answer, a list, TriviaQA's object or either of SQuAD's forms."""
    found = parsed(value)
    lists_texts = isinstance(found, list) and all(isinstance(item, str) for item in found)
    if not (column.endswith("answers") or (is_table and lists_texts) or has_aliases(found)):
        found = value
        if isinstance(value, list) and len(value) > 1 and all(isinstance(item, int | float) for item in value):
            return [text_of(value, f"'{column}'")]  # A sequence, such as that of a sorting task.
    texts = []
    for answer in found if isinstance(found, list) else [found]:
        if has_aliases(answer):
            names = owner.inner(answer, column)
            texts += accepted_answers([names.take("value"), *(names.take("aliases") or ())], names, "aliases")
        elif _is_span(answer, column):
            span = owner.inner(answer, column)
            span.take("answer_start")
            texts += accepted_answers(span.take("text"), span, "text")
        else:
            texts += _spellings(answer, column)
    return [text for text in dict.fromkeys(texts) if text.strip()]

"""Questions with choices, or with several right answers."""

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
from pipeline.data.schemas.fields import Fields, has_content, parsed, structure
from pipeline.errors import MalformedError

ANSWERS = ("gold", "answerkey", "answer", "label", "target", "answer_idx", "correct_answer", "answers")
PLACES = ("gold", "label", "answer_idx")
"""In these columns, answers that fit the choices' places and their texts alike mean the places."""
SPREAD = ("{}", "option_{}", "choice_{}", "option {}")
"""The names of a table's columns, one for each choice."""
_FIRST_OF_A_SPREAD = tuple(pattern.format("a") for pattern in SPREAD)


def _whole(text: str) -> str:
    """A whole number without the `.0` that pandas gives it. Other text stays as it is."""
    return found[1] if (found := re.fullmatch(r"(-?\d+)\.0+", text)) else text


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]
    are_numbers: bool = False
    """The file has them as numbers, not as text."""

    def listed(self) -> str:
        labels = self.labels or itertools.chain(ascii_uppercase, map(str, itertools.count(27)))
        return "\n".join(f"{label}. {text}" for label, text in zip(labels, self.texts, strict=False))

    def by_place(self, word: str, first: int) -> int | None:
        """The choice with this letter, or with this number where they count from `first`."""
        letters = list(ascii_uppercase[: len(self.texts)])
        if word in letters:
            return letters.index(word)
        try:
            index = float(word) - first
        except ValueError:
            return None
        return int(index) if index.is_integer() and 0 <= index < len(self.texts) else None

    def by_text(self, word: str) -> int | None:
        if word in self.texts:
            return self.texts.index(word)
        return next((index for index, text in enumerate(self.texts) if _whole(text) == _whole(word)), None)

    def right(self, answer: Any, column: str, conventions: Conventions) -> int:
        """From its label, its number, its letter or its text."""
        word = text_of(answer, f"'{column}'").strip()
        if word in self.labels:
            return self.labels.index(word)
        place = self.by_place(word, conventions.first_choice)
        text = self.by_text(word)
        if place is None and text is None:
            place = self.by_place(word.upper(), conventions.first_choice)
        if place is None:
            if text is None:
                raise MalformedError(
                    f"its answer {word!r} is none of its {len(self.texts)} choices, by number from "
                    f"{conventions.first_choice}, letter or text"
                )
            return text
        if text is None or self.texts[text] == self.texts[place] or conventions.names_choices_by == "place":
            return place
        if conventions.names_choices_by == "text":
            return text
        if column in PLACES:
            return place
        if self.are_numbers:
            return text
        if not isinstance(answer, str):  # A number, beside choices that are text.
            return place
        raise MalformedError(
            f"its answer {word!r} is ambiguous: it is one choice's place and another's text. Give the place as 'gold'"
        )


def _spread(row: Row) -> list[str]:
    if not row.free(_FIRST_OF_A_SPREAD):
        return []
    for pattern in SPREAD:
        names = list(itertools.takewhile(lambda name: row.free((name,)), map(pattern.format, ascii_lowercase)))
        if len(names) > 1:
            return names
    return []


def has_choices(row: Row) -> bool:
    return bool(row.column("choices") or _spread(row))


def _labelled(given: Any, owner: Fields, column: str) -> tuple[Any, Any]:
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
    """None where this record has none."""
    if not has_choices(row):
        return None
    column = row.column("choices")
    cells = row.take_all("choices") if column else [row.fields.take(name) for name in _spread(row)]
    if not has_content(cells):
        return None
    if len(cells) > 1:
        while not has_content(cells[-1]):
            cells.pop()
    given = cells if len(cells) > 1 or not column else structure(cells[0], f"'{column}'")
    texts, labels = _labelled(given, row.fields, column or "")
    if given and (not isinstance(texts, list) or len(texts) < 2):
        raise MalformedError(f"'{column or 'A'}' is not a list of at least two choices")
    found = [text_of(choice, "a choice").strip() for choice in texts or ()]
    if not found:
        return None
    are_numbers = all(isinstance(choice, int | float) for choice in texts)
    return Choices(found, [str(label) for label in labels][: len(found)], are_numbers)


def survey_choices(rows: Iterable[Row], known: Conventions) -> Conventions:
    """Finds the reading that fits the most answers: places from 0, places from 1, or the choices' texts."""
    fits: Counter[int | str] = Counter()
    for row in rows:
        with suppress(MalformedError):  # It is reported when the record is read.
            choices = read_choices(row)
            word = text_of(row.take("answer"), "the answer").strip()
            if choices and word not in choices.labels:
                fits["text"] += choices.by_text(word) is not None
                fits.update(first for first in (0, 1) if choices.by_place(word, first) is not None)
    first = int(fits[1] > fits[0] and fits[1] >= fits["text"])
    if fits["text"] == fits[first]:
        return replace(known, first_choice=first)
    return replace(known, first_choice=first, names_choices_by="text" if fits["text"] > fits[first] else "place")


def _spellings(answer: Any, column: str) -> list[str]:
    """145.0 is 145, and 1e-05 is 0.00001. The file's own spelling is right too."""
    text = text_of(answer, f"'{column}'")
    if isinstance(answer, float) and text:
        return [_whole(f"{Decimal(str(answer)):f}"), text]
    return [text, _whole(text)]


def has_aliases(value: Any) -> bool:
    """TriviaQA's form of an answer."""
    return isinstance(value, dict) and "value" in value and "aliases" in value


def _is_span(value: Any, column: str) -> bool:
    """SQuAD's form of an answer. Any other object with a `text` is itself the answer."""
    if not isinstance(value, dict) or "text" not in value:
        return False
    return column.endswith("answers") or "answer_start" in value or len(value) == 1


def alternatives(value: Any, owner: Fields, column: str, *, is_table: bool = False) -> list[str]:
    """The right answers: one, a list, TriviaQA's object or either of SQuAD's forms."""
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
            texts += alternatives([names.take("value"), *(names.take("aliases") or ())], names, "aliases")
        elif _is_span(answer, column):
            span = owner.inner(answer, column)
            span.take("answer_start")
            texts += alternatives(span.take("text"), span, "text")
        else:
            texts += _spellings(answer, column)
    return [text for text in dict.fromkeys(texts) if text.strip()]

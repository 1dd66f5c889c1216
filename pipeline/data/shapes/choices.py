"""Questions with choices, or with several right answers."""

import itertools
import re
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from pipeline.data.shapes.columns import Row
from pipeline.data.shapes.content import text_of
from pipeline.data.shapes.fields import Fields, has_content, parsed, structure
from pipeline.errors import MalformedError

ANSWERS = ("gold", "answerkey", "answer", "label", "target", "answer_idx", "correct_answer", "answers")
SPREAD = ("{}", "option_{}", "choice_{}", "option {}")
"""The names of a table's columns, one for each choice."""
_FIRST_OF_A_SPREAD = tuple(pattern.format("a") for pattern in SPREAD)


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str]

    def listed(self) -> str:
        labels = self.labels or itertools.chain(ascii_uppercase, map(str, itertools.count(27)))
        return "\n".join(f"{label}. {text}" for label, text in zip(labels, self.texts, strict=False))

    def right(self, answer: Any, column: str) -> int:
        """From its label, its number from 0, its letter or its text. A table has numbers only as text."""
        word = text_of(answer, f"'{column}'").strip()
        numbers = [str(index) for index in range(len(self.texts))]
        letters = list(ascii_uppercase[: len(self.texts)])
        forms = (self.labels, word), (numbers, re.sub(r"\.0+$", "", word)), (letters, word), (self.texts, word)
        found = [names.index(given) for names, given in forms if given in names]
        if not found and word.upper() in letters:
            return letters.index(word.upper())
        if not found:
            raise MalformedError(
                f"its answer {word!r} is none of its {len(self.texts)} choices, by number from 0, letter or text"
            )
        if len(set(found)) > 1 and isinstance(answer, str) and not self.labels and column not in ("gold", "label"):
            raise MalformedError(
                f"its answer {word!r} is one choice's place and another's text. Give the place as 'gold'"
            )
        return found[0]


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
    return Choices(found, [str(label) for label in labels][: len(found)]) if found else None


def alternatives(value: Any, owner: Fields, column: str) -> list[str]:
    """The right answers: one, a list, or either of SQuAD's forms."""
    found = parsed(value) if column == "answers" else value
    texts = []
    for answer in found if isinstance(found, list) else [found]:
        if isinstance(answer, dict) and "text" in answer:
            span = owner.inner(answer, column)
            span.take("answer_start")
            texts += alternatives(span.take("text"), span, "text")
        else:
            texts.append(text_of(answer, f"'{column}'"))
    return [text for text in dict.fromkeys(texts) if text.strip()]

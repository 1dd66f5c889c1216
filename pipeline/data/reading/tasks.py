"""Reads the items of a benchmark file: minimal pairs, multiple choice, or questions and answers."""

import re
from string import ascii_uppercase
from typing import Any

from pipeline.data.reading.layouts import columns_of
from pipeline.data.reading.messages import from_json, text_of
from pipeline.data.reading.records import MalformedError

MINIMAL_PAIRS = (("sentence_good", "sentence_bad"), ("good", "bad"))
QUESTIONS = ("query", "question", "prompt", "context")
CHOICES = ("choices", "options", "endings")
ANSWERS = ("gold", "answerkey", "answer", "label", "target")


def _right_choice(answer: Any, column: str, choices: list[str], labels: list[str]) -> int:
    """From its label, its number from 0, its letter or its text. A table has numbers only as text."""
    word = text_of(answer, f"'{column}'").strip()
    number = re.sub(r"\.0+$", "", word)
    numbers, letters = [str(index) for index in range(len(choices))], list(ascii_uppercase[: len(choices)])
    forms = (labels, word), (numbers, number), (letters, word), (choices, word)
    found = [names.index(given) for names, given in forms if given in names]
    if not found:
        raise MalformedError(
            f"its answer {word!r} is none of its {len(choices)} choices, by number from 0, letter or text"
        )
    if len(set(found)) > 1 and isinstance(answer, str) and not labels and column not in ("gold", "label"):
        raise MalformedError(f"its answer {word!r} is one choice's place and another's text. Give the place as 'gold'")
    return found[0]


def item_of(record: Any) -> dict[str, Any] | None:
    """In one form per `kind`. None for an item with a blank part."""
    fields = columns_of(record) if isinstance(record, dict) else {}
    for pair in (pair for pair in MINIMAL_PAIRS if set(pair) <= set(fields)):
        sentences = [text_of(fields[name], f"'{name}'").strip() for name in pair]
        return {"kind": "pairs", "question": "", "choices": sentences, "answer": 0} if all(sentences) else None
    asks, offers, tells = (
        next((name for name in names if name in fields), None) for names in (QUESTIONS, CHOICES, ANSWERS)
    )
    if not (asks and tells):
        raise MalformedError(
            "is no benchmark item. Use sentence_good and sentence_bad; question, choices and answer; or question and "
            f"answer. Its keys are: {', '.join(fields) or '(none)'}"
        )
    question = text_of(fields[asks], f"'{asks}'").strip()
    if not offers:
        # GSM8K's form gives the reasoning first.
        answer = text_of(fields[tells], f"'{tells}'").rpartition("####")[2].strip()
        return {"kind": "questions", "question": question, "answer": answer} if question and answer else None
    given = from_json(fields[offers], f"'{offers}'")
    parts = given if isinstance(given, dict) else {"text": given}
    listed, labels = parts.get("text"), [str(label) for label in parts.get("label") or ()]
    if not isinstance(listed, list) or len(listed) < 2:
        raise MalformedError(f"'{offers}' is not a list of at least two choices")
    choices = [text_of(choice, "a choice").strip() for choice in listed]
    right = _right_choice(fields[tells], tells, choices, labels[: len(choices)])
    item = {"kind": "choices", "question": question, "choices": choices, "answer": right}
    return item if question and all(choices) else None

"""Reads the items of a benchmark file: minimal pairs, multiple choice and free questions. A blank item is None."""

from collections.abc import Iterator
from typing import Any

from pipeline.data.schemas.chats import squad_questions
from pipeline.data.schemas.choices import accepted_answers, read_choices
from pipeline.data.schemas.columns import Row, paragraphs

Item = dict[str, Any] | None


def from_minimal_pair(row: Row) -> Iterator[Item]:
    row.require("chosen", "rejected")
    sentences = [row.text(side).strip() for side in ("chosen", "rejected")]
    yield {"kind": "pairs", "question": "", "choices": sentences, "answer": 0} if all(sentences) else None


def _free_question(question: str, answers: list[str]) -> Item:
    # GSM8K's form gives the reasoning first.
    final = [text for answer in answers if (text := answer.rpartition("####")[2].strip())]
    return (
        {"kind": "questions", "question": question, "answer": final[0], "answers": final}
        if question and final
        else None
    )


def from_question(row: Row) -> Iterator[Item]:
    row.require("prompt", "answer")
    question = row.text("prompt").strip()
    question = question and paragraphs(row.text("context").strip(), question, row.text("input", ("input",)).strip())
    column = row.column("answer") or ""
    choices = read_choices(row)
    if choices is None:
        answers = accepted_answers(row.take("answer"), row.fields, column, is_table=row.conventions.is_table)
        asked = _free_question(question, answers)
        system = row.text("system").strip()
        yield asked | {"system": system} if asked and system else asked
        return
    right = choices.index_of(row.take("answer"), column, row.conventions)
    item = {"kind": "choices", "question": question, "choices": choices.texts, "answer": right}
    yield item if question and all(choices.texts) else None


def from_squad_questions(row: Row) -> Iterator[Item]:
    return (_free_question(question, answers) for question, answers in squad_questions(row))

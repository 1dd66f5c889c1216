"""The metrics of a model whose answers are JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from jsonschema.validators import validator_for
from referencing import Registry

from pipeline.data.answers.json_values import NOT_JSON, field_values, parse_answer
from pipeline.evaluation.answers import Answer
from pipeline.evaluation.classification import counted_f1
from pipeline.evaluation.uncertainty import Estimate, mean, ratio


def valid_json(answers: Sequence[Answer]) -> Estimate | None:
    """The share that parses and fits the schema. It is checked by another library than the one that constrains it."""
    schema = answers[0].completion.answers.schema
    if schema is None:
        return None
    validator = validator_for(schema)(schema, registry=Registry())
    values = (parse_answer(answer.text) for answer in answers)
    return mean(value is not NOT_JSON and validator.is_valid(value) for value in values)


def field_f1(answers: Sequence[Answer]) -> Estimate | None:
    """The F1 over all pairs of a field and its value. A value counts only if it is exactly right."""
    if answers[0].kind != "json":
        return None
    pairs = [(field_values(answer.reference), field_values(answer.text)) for answer in answers]
    doubled_hits = [2 * (expected & predicted).total() for expected, predicted in pairs]
    return ratio(doubled_hits, [expected.total() + predicted.total() for expected, predicted in pairs])


def _fields(values: Counter[tuple[str, str]]) -> Iterable[str]:
    return (field for field, _ in values.elements())


def field_table(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """The worst field comes first."""
    right: Counter[str] = Counter()
    expected: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    for answer in answers:
        if answer.kind == "json":
            reference, prediction = map(field_values, (answer.reference, answer.text))
            right.update(_fields(reference & prediction))
            expected.update(_fields(reference))
            predicted.update(_fields(prediction))
    rows = [{"field": name} | counted_f1(right[name], expected[name], predicted[name]) for name in expected | predicted]
    return sorted(rows, key=lambda row: (row["f1"], row["field"]))

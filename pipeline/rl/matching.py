"""Whether an answer is the expected one. Users call these as `snakelm.rewards`."""

from collections.abc import Sequence

from pipeline.rl.final_number import final_number

Expected = str | float | Sequence[str | float] | None
"""The right answer, or a list of answers that are all right."""


def _as_texts(expected: Expected) -> list[str]:
    if expected is None:
        return []
    values = [expected] if isinstance(expected, str) or not isinstance(expected, Sequence) else expected
    return [str(value).removesuffix(".0") if isinstance(value, float) else str(value) for value in values]


def exact(answer: str, expected: Expected) -> int:
    """1 if they are equal but for white space around them, else 0."""
    return int(answer.strip() in map(str.strip, _as_texts(expected)))


def number(answer: str, expected: Expected) -> int:
    """1 if their final numbers are equal, else 0."""
    given = final_number(answer)
    return int(given is not None and given in map(final_number, _as_texts(expected)))

"""Finds the values that JSON answers copy from their prompts, such as a person's name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import regex

from pipeline.data.answers.json_values import Field, leaves_of, parse_answer
from pipeline.data.schemas.fields import as_written

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
"""The scripts that have no spaces between words. Each of their characters counts as a word."""
_PIECE = regex.compile(rf"[^\W{UNSPACED}]+|(?s:.)")

MOSTLY = 0.9
EXCEPTIONS = 0.01
"""The share of a key's values that may be no span, as by a typing error."""
FEWEST_VALUES = 20
NEW_VALUES = 0.1
"""A key with a smaller chance of a new value may be a choice among a few, which a prompt can put in other words."""
MOST_REPEATS = 2
"""A value that is not copied more often than this is a stand-in, such as "unknown", and must stay possible."""


def pieces_of(text: str) -> list[str]:
    """Its words, and each character between them. A span is made of whole pieces."""
    pieces: list[str] = _PIECE.findall(text)
    return pieces


def places_of(value: str, text: str) -> list[int]:
    """Where the value is a span of the text."""
    edges = set(accumulate(map(len, pieces_of(text)), initial=0))
    return sorted(edge for edge in edges if text.startswith(value, edge) and edge + len(value) in edges)


def chance_of_new(values: Sequence[Any]) -> float:
    """The share of values that occur once estimates how often the next one is new (Good, 1953)."""
    if len(values) < FEWEST_VALUES:
        return 0.0
    return sum(count == 1 for count in Counter(values).values()) / len(values)


def spelled_leaf(leaf: Any) -> str:
    """As it would stand in a prompt."""
    return leaf if isinstance(leaf, str) else as_written(leaf)


def mostly_copied_fields(prompts_and_answers: Iterable[tuple[str, str]]) -> set[Field]:
    """The fields whose values augmentation may swap. It leaves a value alone that it cannot find in the prompt."""
    values: Counter[Field] = Counter()
    copies: Counter[Field] = Counter()
    for prompt, answer in prompts_and_answers:
        for field, value in leaves_of(parse_answer(answer)):
            values[field] += 1
            copies[field] += not isinstance(value, bool) and spelled_leaf(value) in prompt
    return {field for field, count in values.items() if copies[field] >= MOSTLY * count}


def copied_keys(prompts_and_answers: Iterable[tuple[str, str]]) -> list[str]:
    """The keys whose strings decoding binds to spans of the prompt. That rules out all else, so this test is strict."""
    values: dict[str, list[str]] = defaultdict(list)
    exceptions: dict[str, Counter[str]] = defaultdict(Counter)
    for prompt, answer in prompts_and_answers:
        for (_, key), value in leaves_of(parse_answer(answer)):
            if key is not None and isinstance(value, str):
                values[key].append(value)
                exceptions[key][value] += value != value.strip() or not places_of(value, prompt)
    return [
        key
        for key, own in values.items()
        if exceptions[key].total() <= EXCEPTIONS * len(own)
        and max(exceptions[key].values()) <= MOST_REPEATS
        and chance_of_new(own) >= NEW_VALUES
    ]

"""Finds the keys of JSON answers whose strings are always spans of the prompt, such as a person's name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import regex

from pipeline.data.answers.json_values import parse_answer

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
"""The scripts that have no spaces between words. Each of their characters counts as a word."""
_PIECE = regex.compile(rf"[^\W{UNSPACED}]+|(?s:.)")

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


def _strings(value: Any, key: str | None = None) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for own_key, item in value.items():
            yield from _strings(item, own_key)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, key)
    elif isinstance(value, str) and key is not None:
        yield key, value


def copied_keys(prompts_and_answers: Iterable[tuple[str, str]]) -> list[str]:
    values: dict[str, list[str]] = defaultdict(list)
    exceptions: dict[str, Counter[str]] = defaultdict(Counter)
    for prompt, answer in prompts_and_answers:
        for key, value in _strings(parse_answer(answer)):
            values[key].append(value)
            exceptions[key][value] += not places_of(value, prompt)
    return [
        key
        for key, own in values.items()
        if exceptions[key].total() <= EXCEPTIONS * len(own)
        and max(exceptions[key].values()) <= MOST_REPEATS
        and chance_of_new(own) >= NEW_VALUES
    ]

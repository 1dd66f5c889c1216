"""Data augmentation for labels and JSON: variants of a prompt that have a known answer.

It needs no dictionary or rule of any language. Every word or value that it adds comes from the training chats.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import Any, NamedTuple

import regex

from pipeline.data.answers.json_values import parse_answer
from pipeline.data.schemas.fields import as_written

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
"""The scripts that have no spaces between words. Each of their characters counts as a word."""
WORD = regex.compile(rf"\s*(?:[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+)")
"""With the white space before it."""
CHARACTER = regex.compile(r"\X")
_LETTER = regex.compile(rf"[^\W{UNSPACED}]")

LOWER_CASE = 0.5
COPIED_FROM = 0.9
"""A field counts as copied if this share of its values stands in the prompt."""
SWAPPED = 0.5
FEWEST_FOR_NEW_VALUES = 20


class Example(NamedTuple):
    prompt: str
    answer: str


class WordNoise(NamedTuple):
    """The chances for each word."""

    dropped: float
    followed_by_another: float
    misspelt: float


LABEL_NOISE = WordNoise(0.12, 0.08, 0.05)
JSON_NOISE = WordNoise(0.04, 0.02, 0.02)


def _misspelt(word: str, random: Random) -> str:
    """With one character left out, doubled, or swapped with the next."""
    letters = word.lstrip()
    characters = CHARACTER.findall(letters)
    if len(characters) < 3:
        return word
    at = random.randrange(len(characters) - 1)
    first, second = characters[at : at + 2]
    characters[at : at + 2] = random.choice((second, first * 2 + second, second + first))
    return word.removesuffix(letters) + "".join(characters)


def _later_words(texts: Iterable[str]) -> list[str]:
    """Without the first word of each text, which lacks its space."""
    return [word for text in texts for word in WORD.findall(text)[1:]]


def _noisy(text: str, noise: WordNoise, other_words: Sequence[str], random: Random) -> str:
    words = []
    for word in WORD.findall(text):
        draw = random.random()
        if draw >= noise.dropped:
            words.append(_misspelt(word, random) if draw < noise.dropped + noise.misspelt else word)
        if other_words and random.random() < noise.followed_by_another:
            words.append(random.choice(other_words))
    return "".join(words) + text[len(text.rstrip()) :]


class LabelVariation:
    """Drops, inserts and misspells words. The label stays."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._words = _later_words(example.prompt for example in examples)

    def __call__(self, example: Example, random: Random) -> Example:
        prompt = _noisy(example.prompt, LABEL_NOISE, self._words, random).strip() or example.prompt
        return Example(prompt.lower() if random.random() < LOWER_CASE else prompt, example.answer)


def _mapped(value: Any, change: Callable[[str, Any], Any], field: str = "") -> Any:
    """The JSON value with each of its strings and numbers changed. `change` also gets the name of their field."""
    if isinstance(value, dict):
        return {key: _mapped(item, change, f"{field}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change, f"{field}[]") for item in value]
    return value if value is None or isinstance(value, bool) else change(field, value)


def _leaves(value: Any) -> list[tuple[str, Any]]:
    leaves: list[tuple[str, Any]] = []
    _mapped(value, lambda field, leaf: leaves.append((field, leaf)))
    return leaves


def _spelled(leaf: Any) -> str:
    return leaf if isinstance(leaf, str) else as_written(leaf)


def _only_place(text: str, prompt: str) -> int | None:
    """Where the text stands in the prompt as whole words, if it does so exactly once."""

    def is_inside_a_word(at: int) -> bool:
        return 0 < at < len(prompt) and bool(_LETTER.match(prompt[at - 1]) and _LETTER.match(prompt[at]))

    places = []
    at = prompt.find(text) if text.strip() else -1
    while at >= 0:
        if not (is_inside_a_word(at) or is_inside_a_word(at + len(text))):
            places.append(at)
        at = prompt.find(text, at + 1)
    return places[0] if len(places) == 1 else None


class _Span(NamedTuple):
    """A value of the answer, where it stands in the prompt."""

    start: int
    end: int
    field: str
    value: Any


class _Extraction(NamedTuple):
    answer: Any
    spans: list[_Span]
    """In the order of the prompt. They don't overlap."""
    between: list[str]
    """The prompt's text before, between and after the spans."""
    rest: str
    """What the answer says besides its copied fields."""
    is_whole: bool
    """Whether it copies something, and all of that is in the spans. Only then can noise not hit a value."""


def _extraction(example: Example, copied_fields: set[str]) -> _Extraction:
    answer = parse_answer(example.answer)
    leaves = _leaves(answer)
    copied = [(field, value) for field, value in leaves if field in copied_fields]
    texts = [_spelled(value) for _, value in copied]
    spans = []
    for (field, value), text in zip(copied, texts, strict=True):
        is_part_of_another = sum(text in other or other in text for other in texts) > 1
        if not is_part_of_another and (start := _only_place(text, example.prompt)) is not None:
            spans.append(_Span(start, start + len(text), field, value))
    spans.sort(key=lambda span: span.start)
    edges = [0, *(edge for span in spans for edge in (span.start, span.end)), len(example.prompt)]
    if edges != sorted(edges):
        return _Extraction(answer, [], [example.prompt], "", is_whole=False)
    between = [example.prompt[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    rest = as_written([[field, value] for field, value in leaves if field not in copied_fields])
    return _Extraction(answer, spans, between, rest, is_whole=0 < len(spans) == len(copied))


def _copied_fields(examples: Sequence[Example]) -> set[str]:
    values: Counter[str] = Counter()
    copies: Counter[str] = Counter()
    for example in examples:
        for field, value in _leaves(parse_answer(example.answer)):
            values[field] += 1
            copies[field] += _spelled(value) in example.prompt
    return {field for field, count in values.items() if copies[field] >= COPIED_FROM * count}


class JsonVariation:
    """Swaps the values that the answer copies from the prompt, in both places, for other chats' values or new ones.

    A value comes only from a chat whose answer agrees in all that is not copied. So where an answer derives a country
    from a city, the city is swapped only for another of that country.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        copied_fields = _copied_fields(examples)
        self._extractions = {example: _extraction(example, copied_fields) for example in examples}
        self._values: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for one in self._extractions.values():
            for span in one.spans:
                self._values[span.field, one.rest].append(span.value)
        self._chance_of_new = {key: _chance_of_new(values) for key, values in self._values.items()}
        self._words = _later_words(text for one in self._extractions.values() for text in one.between)
        self._distinct_words = sorted(set(_later_words(example.prompt for example in examples)))

    def _other_value(self, key: tuple[str, str], random: Random) -> Any:
        value = random.choice(self._values[key])
        if isinstance(value, str) and self._distinct_words and random.random() < self._chance_of_new[key]:
            words = WORD.findall(f" {value}")
            return "".join(random.choice((word, random.choice(self._distinct_words))) for word in words).strip()
        return value

    def __call__(self, example: Example, random: Random) -> Example:
        one = self._extractions[example]
        swaps = {
            (span.field, span.value): self._other_value((span.field, one.rest), random)
            for span in one.spans
            if random.random() < SWAPPED
        }
        values = [_spelled(swaps.get((span.field, span.value), span.value)) for span in one.spans]
        between = one.between
        if one.is_whole:
            between = [_noisy(text, JSON_NOISE, self._words, random) for text in between]
        prompt = "".join(text + value for text, value in zip(between, [*values, ""], strict=True))
        answer = _mapped(one.answer, lambda field, value: swaps.get((field, value), value))
        return Example(prompt.strip() or example.prompt, as_written(answer))


def _chance_of_new(values: Sequence[Any]) -> float:
    """The share of values that occur once estimates how often the next one is new (Good, 1953)."""
    if len(values) < FEWEST_FOR_NEW_VALUES:
        return 0.0
    return sum(count == 1 for count in Counter(values).values()) / len(values)


VARIATIONS: dict[str, Callable[[Sequence[Example]], Callable[[Example, Random], Example]]] = {
    "label": LabelVariation,
    "json": JsonVariation,
}

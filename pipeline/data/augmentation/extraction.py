"""Augmentation for JSON: the values that an answer copies from its prompt are swapped, and tagged in the prompt."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle
from random import Random
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.answers.copied_values import chance_of_new, places_of
from pipeline.data.answers.json_values import parse_answer
from pipeline.data.augmentation.chats import Example, Placed, Variant
from pipeline.data.augmentation.words import WORD, WordNoise, later_words, noisy
from pipeline.data.batch import Batch
from pipeline.data.schemas.fields import as_written
from pipeline.tokenization.base import Tokenizer

NOISE = WordNoise(0.04, 0.02, 0.02)
COPIED_FROM = 0.9
"""A field counts as copied if this share of its values stands in the prompt."""
SWAPPED = 0.5

Pieces = list[tuple[str, str | None]]
"""A prompt in pieces, each with the field whose value it is. The list is empty if some value's place is not known."""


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
        if text.strip() and not is_part_of_another and len(places := places_of(text, example.prompt)) == 1:
            spans.append(_Span(places[0], places[0] + len(text), field, value))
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


class SwappedValues:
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
        self._chance_of_new = {key: chance_of_new(values) for key, values in self._values.items()}
        self._words = later_words(text for one in self._extractions.values() for text in one.between)
        self._distinct_words = sorted(set(later_words(example.prompt for example in examples)))

    def _other_value(self, key: tuple[str, str], random: Random) -> Any:
        value = random.choice(self._values[key])
        if isinstance(value, str) and self._distinct_words and random.random() < self._chance_of_new[key]:
            words = WORD.findall(f" {value}")
            return "".join(random.choice((word, random.choice(self._distinct_words))) for word in words).strip()
        return value

    def _variant(self, example: Example, random: Random) -> Variant[Pieces]:
        one = self._extractions[example]
        swaps = {
            (span.field, span.value): self._other_value((span.field, one.rest), random)
            for span in one.spans
            if random.random() < SWAPPED
        }
        between = [noisy(text, NOISE, self._words, random) for text in one.between] if one.is_whole else one.between
        pieces: Pieces = [(between[0].lstrip(), None)]
        for span, text in zip(one.spans, between[1:], strict=True):
            pieces += [(_spelled(swaps.get((span.field, span.value), span.value)), span.field), (text, None)]
        prompt = "".join(text for text, _ in pieces).rstrip() or example.prompt
        answer = _mapped(one.answer, lambda field, value: swaps.get((field, value), value))
        return Variant(Example(prompt, as_written(answer)), pieces if one.is_whole else [])

    def vary(self, examples: Sequence[Example], randoms: Sequence[Random]) -> list[Variant[Pieces]]:
        return list(map(self._variant, examples, randoms))

    def with_targets(self, batch: Batch, placed: Sequence[Placed[Pieces]]) -> Batch:
        return batch


class TaggedValues(SwappedValues):
    """Also trains each token of the prompt on its BIO tag: whether it begins a field's value, goes on one, or neither.

    Nothing else reads what a model predicts within a prompt, so rare token ids can stand for the tags.
    """

    def __init__(self, examples: Sequence[Example], tokenizer: Tokenizer) -> None:
        super().__init__(examples)
        self._bytes = tokenizer.pieces
        answers = np.concatenate([tokenizer.encode_in_chat(example.answer) for example in examples])
        counts_V = np.bincount(answers, minlength=tokenizer.vocab_size)
        counts_V[list(tokenizer.all_special_ids())] = len(answers)
        rarest = cycle(np.argsort(counts_V, kind="stable").tolist())
        fields = sorted({field for field, _ in self._values})
        self._tags: dict[str | None, tuple[int, ...]] = {None: (next(rarest),) * 2}
        self._tags |= {field: (next(rarest), next(rarest)) for field in fields}

    def with_targets(self, batch: Batch, placed: Sequence[Placed[Pieces]]) -> Batch:
        for (example, pieces), chat, row, start in placed:
            tokens = [self._bytes[token_id] for token_id in chat.tokens[: chat.trained.argmax() - 1].tolist()]
            prompt = example.prompt.encode()
            offset = b"".join(tokens).rfind(b"\n" + prompt) + 1
            if not (pieces and offset):
                continue
            edges = list(accumulate((len(text.encode()) for text, _ in pieces), initial=0))
            for place, (token, end) in enumerate(zip(tokens, accumulate(map(len, tokens)), strict=True), start):
                last_byte = end - 1 - offset
                if 0 <= last_byte < len(prompt) and not token.isspace():
                    piece = bisect_right(edges, last_byte) - 1
                    goes_on = last_byte - len(token) >= edges[piece]
                    batch.targets[row, place] = self._tags[pieces[piece][1]][goes_on]
        return batch

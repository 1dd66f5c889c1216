"""Augmentation for JSON: the values that an answer copies from its prompt are swapped, and tagged in the prompt."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, cycle
from random import Random
from typing import Any

import numpy as np

from pipeline.data.answers.copied_values import chance_of_new, mostly_copied_fields, spelled_leaf
from pipeline.data.answers.json_values import Field, with_leaves
from pipeline.data.augmentation.chats import Example, Placed, Variant
from pipeline.data.augmentation.templates import Crossover, Slot, template_of
from pipeline.data.augmentation.words import WORD, WordNoise, later_words, noisy
from pipeline.data.batch import Batch
from pipeline.data.schemas.fields import as_written
from pipeline.tokenization.base import Tokenizer

NOISE = WordNoise(0.04, 0.02, 0.02)
CROSSED = 0.6
SWAPPED = 0.8

Pieces = list[tuple[str, Field | None]]
"""A prompt in pieces, each with the field whose value it is. The list is empty if some value's place is not known."""


class SwappedValues:
    """Swaps the values that the answer copies from the prompt, in both places, for other chats' values or new ones.

    A value comes only from a chat whose answer agrees in all that is not copied. So where an answer derives a country
    from a city, the city is swapped only for another of that country.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        copied_fields = mostly_copied_fields(examples)
        self._templates = {example: template_of(example, copied_fields) for example in examples}
        self._crossover = Crossover(self._templates.values())
        self._values: dict[tuple[Field, str], list[Any]] = defaultdict(list)
        for template in self._templates.values():
            for field, value in template.slots:
                self._values[field, template.rest].append(value)
        self._chance_of_new = {key: chance_of_new(values) for key, values in self._values.items()}
        self._words_between = later_words(text for one in self._templates.values() for text in one.between)
        self._words = later_words(example.prompt for example in examples)
        self._distinct_words = sorted(set(self._words))

    def _new_value(self, value: str, other: str, random: Random) -> str:
        """A splice of two values, or one with some words replaced by rare or by common ones.

        Common words, such as "to", teach the model not to end a value at the first word that often follows one.
        """
        words = WORD.findall(f" {value}")
        replacements = random.choice((self._distinct_words, self._words, None))
        if replacements:
            return "".join(random.choice((word, random.choice(replacements))) for word in words).strip()
        ending = WORD.findall(f" {other}")
        return "".join(words[: random.randint(1, len(words))] + ending[random.randrange(len(ending)) :]).strip()

    def _other_value(self, key: tuple[Field, str], random: Random) -> Any:
        value, other = random.choices(self._values[key], k=2)
        if isinstance(value, str) and random.random() < self._chance_of_new[key]:
            return self._new_value(value, spelled_leaf(other), random)
        return value

    def _variant(self, example: Example, random: Random) -> Variant[Pieces]:
        template = self._templates[example]
        if random.random() < CROSSED:
            template = self._crossover.crossed(template, random)
        swaps = {
            slot: self._other_value((slot.field, template.rest), random)
            for slot in template.slots
            if random.random() < SWAPPED
        }
        between = template.between
        if template.is_whole:
            between = [noisy(text, NOISE, self._words_between, random) for text in between]
        pieces: Pieces = [(between[0].lstrip(), None)]
        for slot, text in zip(template.slots, between[1:], strict=True):
            pieces += [(spelled_leaf(swaps.get(slot, slot.value)), slot.field), (text, None)]
        prompt = "".join(text for text, _ in pieces).rstrip() or example.prompt
        answer = with_leaves(template.answer, lambda field, value: swaps.get(Slot(field, value), value))
        return Variant(Example(prompt, as_written(answer)), pieces if template.is_whole else [])

    def vary(self, examples: Sequence[Example], randoms: Sequence[Random]) -> list[Variant[Pieces]]:
        return list(map(self._variant, examples, randoms))

    def with_targets(self, batch: Batch, placed: Sequence[Placed[Pieces]]) -> Batch:
        return batch


class TaggedValues(SwappedValues):
    """Also trains each token of the prompt on its BIO tag: whether it begins a field's value, goes on one, or neither.

    Nothing else reads what a model predicts within a prompt, so rare token ids can stand for the tags. They are
    predicted without the last block, so that this block can read them when it writes the answer.
    """

    def __init__(self, examples: Sequence[Example], tokenizer: Tokenizer) -> None:
        super().__init__(examples)
        self._bytes = tokenizer.pieces
        answers = np.concatenate([tokenizer.encode_in_chat(example.answer) for example in examples])
        counts_V = np.bincount(answers, minlength=tokenizer.vocab_size)
        counts_V[list(tokenizer.all_special_ids())] = len(answers)
        rarest = cycle(np.argsort(counts_V, kind="stable").tolist())
        fields = sorted({field for field, _ in self._values}, key=str)
        self._tags: dict[Field | None, tuple[int, ...]] = {None: (next(rarest),) * 2}
        self._tags |= {field: (next(rarest), next(rarest)) for field in fields}

    def with_targets(self, batch: Batch, placed: Sequence[Placed[Pieces]]) -> Batch:
        is_tag_BT = np.zeros(batch.targets.shape, np.bool_)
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
                    is_tag_BT[row, place] = True
        return batch.with_extras(early_exits=is_tag_BT)

"""Augmentation for labels: noise in the prompts, and for a new model the probabilities of a linear teacher.

Noise can take away the word that decided a label. The teacher's probabilities say how much of the label is left.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray

from pipeline.data.augmentation.chats import Example, Placed, Variant, rendered
from pipeline.data.augmentation.linear_teacher import LinearTeacher
from pipeline.data.augmentation.words import WordNoise, later_words, noisy
from pipeline.data.batch import Batch
from pipeline.tokenization.base import Tokenizer

log = logging.getLogger(__name__)

NOISE = WordNoise(0.12, 0.1, 0.06)
LOWER_CASE = 0.25
LARGEST_SHARE = 0.75
"""Of the teacher in the targets. The chats' own labels let the model learn what the teacher cannot."""
TEMPERATURE = 1.5
LIKELIEST = 16
"""How many labels a chat's targets have probabilities for."""
MOST_TAUGHT = 10_000_000
"""Chats times labels. More would take the teacher over a minute to fit."""

Likeliest = tuple[NDArray[np.int64], NDArray[np.float32]]
"""The indices of some labels, and their probabilities."""


def _noisy_prompt(prompt: str, noise: WordNoise, words: Sequence[str], random: Random) -> str:
    prompt = noisy(prompt, noise, words, random).strip() or prompt
    return prompt.lower() if random.random() < LOWER_CASE else prompt


class NoisyLabels:
    """Drops, inserts and misspells words. The label stays."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._words = later_words(example.prompt for example in examples)

    def vary(self, examples: Sequence[Example], randoms: Sequence[Random]) -> list[Variant[None]]:
        return [
            Variant(Example(_noisy_prompt(prompt, NOISE, self._words, random), answer), None)
            for (prompt, answer), random in zip(examples, randoms, strict=True)
        ]

    def with_targets(self, batch: Batch, placed: Sequence[Placed[None]]) -> Batch:
        return batch


def _label_tokens(tokenizer: Tokenizer, labels: Sequence[str]) -> NDArray[np.int64]:
    """The trained tokens of each label, padded with 0."""
    chats = (
        rendered(tokenizer, {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": label}]})
        for label in labels
    )
    tokens = [chat.tokens[chat.trained] for chat in chats]
    longest = max(map(len, tokens))
    return np.array([np.pad(one, (0, longest - len(one))) for one in tokens], np.int64)


class TaughtLabels:
    """Trains on a blend of each chat's own label with the teacher's probabilities."""

    def __init__(self, examples: Sequence[Example], validation: Sequence[Example], tokenizer: Tokenizer) -> None:
        self._words = later_words(example.prompt for example in examples)
        self._labels = sorted({example.answer for example in examples})
        self._indices = {label: index for index, label in enumerate(self._labels)}
        self._tokens_LM = _label_tokens(tokenizer, self._labels)
        prompts, answers = zip(*examples, strict=True)
        self._teacher = LinearTeacher(prompts, [self._indices[answer] for answer in answers])
        self.share = LARGEST_SHARE * self._skill(validation)
        """The teacher's share of the blend. So a model is not held back by a teacher that cannot do the job."""
        # A good teacher relabels what noise has changed, so there can be more of it.
        more = 1 + 2 * self.share
        self._noise = WordNoise(more * NOISE.dropped, more * NOISE.followed_by_another, NOISE.misspelt)

    def _skill(self, validation: Sequence[Example]) -> float:
        """The share of the mistakes of always giving the commonest label that the teacher avoids."""
        prompts, answers = zip(*validation, strict=True)
        guesses = (self._labels[index] for index in self._teacher.probabilities(prompts).argmax(1))
        mistakes = sum(guess != answer.strip() for guess, answer in zip(guesses, answers, strict=True))
        return max(0.0, 1 - (mistakes + 1) / (len(answers) - max(Counter(answers).values()) + 1))

    def vary(self, examples: Sequence[Example], randoms: Sequence[Random]) -> list[Variant[Likeliest]]:
        prompts = [
            _noisy_prompt(example.prompt, self._noise, self._words, random)
            for example, random in zip(examples, randoms, strict=True)
        ]
        blend_PL = self.share * self._teacher.probabilities(prompts, TEMPERATURE)
        blend_PL[np.arange(len(examples)), [self._indices[example.answer] for example in examples]] += 1 - self.share
        labels_PK = np.argsort(-blend_PL, axis=1, kind="stable")[:, :LIKELIEST]
        blend_PK = np.take_along_axis(blend_PL, labels_PK, 1)
        variants = []
        for prompt, labels_K, blend_K, random in zip(prompts, labels_PK, blend_PK, randoms, strict=True):
            [drawn] = random.choices(labels_K.tolist(), blend_K.tolist())
            variants.append(Variant(Example(prompt, self._labels[drawn]), (labels_K, blend_K)))
        return variants

    def with_targets(self, batch: Batch, placed: Sequence[Placed[Likeliest]]) -> Batch:
        """Each token of the drawn label gets the next tokens of the labels that begin alike, by their probabilities."""
        soft = batch.with_soft_targets(min(LIKELIEST, len(self._labels)))
        if not placed:
            return soft
        notes = (one.variant.note for one in placed)
        labels_PK, blend_PK = map(np.array, zip(*notes, strict=True))
        drawn_P = [self._indices[one.variant.example.answer] for one in placed]
        tokens_PMK = self._tokens_LM[labels_PK].transpose(0, 2, 1)
        differs_PMK = tokens_PMK != self._tokens_LM[drawn_P][..., None]
        weights_PMK = blend_PK[:, None] * (differs_PMK.cumsum(1) == differs_PMK)  # It is 0 after a difference.
        weights_PMK /= weights_PMK.sum(2, keepdims=True)
        for one, tokens_MK, weights_MK in zip(placed, tokens_PMK, weights_PMK, strict=True):
            places = one.start - 1 + one.chat.trained.nonzero()[0]
            soft.extras["soft_ids"][one.row, places] = tokens_MK[: len(places)]
            soft.extras["soft_probabilities"][one.row, places] = weights_MK[: len(places)]
        return soft


def label_augmentation(
    examples: Sequence[Example], validation: Sequence[Example], new_tokenizer: Tokenizer | None
) -> NoisyLabels | TaughtLabels:
    """Only a new model has a teacher, since a trained one knows more than it. `new_tokenizer` is such a model's."""
    labels = len({example.answer for example in examples})
    if new_tokenizer and validation and 1 < labels <= MOST_TAUGHT / max(1, len(examples)):
        taught = TaughtLabels(examples, validation, new_tokenizer)
        log.debug(f"the linear teacher has a share of {taught.share:.2f} in the targets")
        if taught.share:
            return taught
    return NoisyLabels(examples)

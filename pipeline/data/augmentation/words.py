"""Drops, inserts and misspells the words of texts, in any script."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import NamedTuple

import regex

from pipeline.data.answers.copied_values import UNSPACED

WORD = regex.compile(rf"\s*(?:[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+)")
"""With the white space before it."""
CHARACTER = regex.compile(r"\X")


class WordNoise(NamedTuple):
    """The chances for each word."""

    dropped: float
    followed_by_another: float
    misspelt: float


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


def later_words(texts: Iterable[str]) -> list[str]:
    """Without the first word of each text, which lacks its space."""
    return [word for text in texts for word in WORD.findall(text)[1:]]


def noisy(text: str, noise: WordNoise, other_words: Sequence[str], random: Random) -> str:
    words = []
    for word in WORD.findall(text):
        draw = random.random()
        if draw >= noise.dropped:
            words.append(_misspelt(word, random) if draw < noise.dropped + noise.misspelt else word)
        if other_words and random.random() < noise.followed_by_another:
            words.append(random.choice(other_words))
    return "".join(words) + text[len(text.rstrip()) :]

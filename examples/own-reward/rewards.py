"""The format to learn: one sentence of six to twelve words that names the thing once."""

import re

MOST_WORDS = 12


def one_short_sentence(prompt: str, answer: str, thing: str, ended: bool) -> float:
    """`thing` is a column of questions.csv. A model that never gets all of it right still learns from the parts."""
    checks = [
        ended,
        answer.lower().count(thing) == 1,  # With `thing in answer`, it learns to say "A dog is a dog."
        bool(re.fullmatch(r"[A-Z][^.!?\n]*\.", answer.strip())),
        6 <= len(answer.split()) <= MOST_WORDS,
    ]
    return sum(checks) / len(checks)

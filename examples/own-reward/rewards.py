"""The format to learn: one sentence of at most twelve words that names the thing."""

import re

MOST_WORDS = 12


def one_short_sentence(prompt: str, answer: str, thing: str, ended: bool) -> float:
    """`thing` is a column of questions.csv. A model that never gets all of it right still learns from the parts."""
    checks = [
        ended,
        thing in answer.lower(),
        bool(re.fullmatch(r"[A-Z][^.!?\n]*\.", answer.strip())),
        4 <= len(answer.split()) <= MOST_WORDS,
    ]
    return sum(checks) / len(checks)

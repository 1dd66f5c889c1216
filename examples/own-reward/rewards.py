"""The format to learn: an answer opens with a sentence of six to twelve words that names the thing once."""

FEWEST_WORDS, MOST_WORDS = 6, 12


def short_opening(prompt: str, answer: str, thing: str) -> float:
    """`thing` is a column of questions.csv. The model seldom gets it right at first, so coming nearer pays too."""
    sentence, stop, _ = answer.strip().partition(".")
    words = len(sentence.split())
    if sentence.lower().count(thing) != 1 or words < FEWEST_WORDS:  # Or it learns to say "A dog is a dog."
        return 0.0
    return (min(1.0, MOST_WORDS / words) + bool(stop)) / 2

"""Seeded data that needs no network: stories from templates, questions that they answer, and digits to sort."""

import random
from collections.abc import Callable, Iterator

from pipeline.data.records import Record

WORDS = {
    "name": [
        "Ada",
        "Ben",
        "Cleo",
        "Dev",
        "Eva",
        "Finn",
        "Gus",
        "Hana",
        "Ivo",
        "Jade",
        "Kit",
        "Leo",
        "Mia",
        "Noor",
        "Otto",
        "Pia",
    ],
    "animal": ["cat", "dog", "fox", "frog", "bear", "mouse", "duck", "goat", "owl", "pig", "rabbit", "horse"],
    "colour": ["red", "blue", "green", "yellow", "pink", "black", "white", "brown"],
    "thing": ["ball", "kite", "hat", "book", "drum", "box", "shell", "key", "boat", "cup"],
    "place": ["park", "forest", "garden", "beach", "farm", "school", "market", "river"],
    "food": ["bread", "cake", "soup", "rice", "cheese", "pie", "corn", "honey"],
    "mood": ["happy", "tired", "proud", "sleepy", "calm", "glad"],
    "weather": ["sunny", "rainy", "windy", "cold", "warm", "foggy"],
}
SENTENCES = (
    (
        "Once upon a time there was a {animal} named {name}.",
        "{name} was a little {animal}.",
        "There once lived a {animal} called {name}.",
    ),
    (
        "One {weather} day, {name} went to the {place}.",
        "On a {weather} morning the {animal} ran to the {place}.",
        "It was {weather}, so {name} walked to the {place}.",
    ),
    (
        "There {name} found a {colour} {thing}.",
        "In the {place} lay a {colour} {thing}, and {name} picked it up.",
        "Soon the {animal} found a {colour} {thing}.",
    ),
    (
        "{name} took the {thing} home and ate some {food}.",
        "After a game with the {colour} {thing}, {name} ate {food}.",
        "Then the {animal} left the {place} and had {food} for dinner.",
    ),
    ("That night {name} felt {mood}.", "The {animal} felt {mood}.", "{name} felt very {mood}."),
    # Each fact comes up twice, so that pretraining teaches a model to look back for it.
    (
        "The {mood} {animal} dreamed of {food} and a {colour} {thing}.",
        "It was a {mood} day, with {food} and a {colour} {thing} from the {place}.",
        "A {mood} {name} put the {food} beside the {colour} {thing}.",
    ),
)
QUESTIONS = (
    ("What was the {animal} called?", "It was called {name}."),
    ("What kind of animal was {name}?", "A {animal}."),
    ("Where did {name} go?", "To the {place}."),
    ("What did {name} find?", "A {colour} {thing}."),
    ("What colour was the {thing}?", "It was {colour}."),
    ("What did {name} eat?", "Some {food}."),
    ("How did {name} feel?", "Very {mood}."),
)
DEFAULT_COUNT = 10_000


def _story(rng: random.Random) -> tuple[str, dict[str, str]]:
    facts = {slot: rng.choice(words) for slot, words in WORDS.items()}
    return " ".join(rng.choice(forms) for forms in SENTENCES).format(**facts), facts


def _question(rng: random.Random) -> dict[str, str]:
    story, facts = _story(rng)
    question, answer = (text.format(**facts) for text in rng.choice(QUESTIONS))
    return {"question": f"{story} {question}", "answer": answer}


def _sorting(rng: random.Random) -> dict[str, str]:
    digits = rng.choices("0123456789", k=rng.randint(5, 10))
    return {"question": f"Sort {''.join(digits)}", "answer": "".join(sorted(digits))}


KINDS: dict[str, Callable[[random.Random], dict[str, str]]] = {
    "stories": lambda rng: {"text": _story(rng)[0]},
    "questions": _question,
    "sorting": _sorting,
}


def generate(kind: str, count: int | None) -> Iterator[Record]:
    """Each kind has its own seed, so the questions are about other stories than the pretraining text holds."""
    rng = random.Random(kind)
    for number in range(1, (count or DEFAULT_COUNT) + 1):
        yield Record(f" {number}", KINDS[kind](rng))

"""Tells whether two records ask the same, however each is spelled."""

import itertools
import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import regex
import xxhash
from numpy.typing import NDArray

from pipeline.data.schemas.choices import Choices
from pipeline.data.seeding import Hashes
from pipeline.tokenization.chat import Chat, Message

# An opening that more chats have than both of these, such as a greeting, says nothing of what they ask.
FEW_CHATS = 5
STOCK_SHARE = 0.005
# A shorter turn later in a chat, such as "Why?", means nothing by itself.
SHORTEST_LATER_TURN = 4

_INVISIBLE = regex.compile(r"\p{Cf}|(?<=\p{L})['’ʼ`´](?=\p{L})")
_DASH_BETWEEN_WORDS = regex.compile(r"(?<=\p{L}{2}) ?\p{Pd}+ ?(?=\p{L}{2})")
_PIECE = regex.compile(
    r"""[\p{Han}\p{Hiragana}\p{Katakana}]
      | (?:(?<!\w)\.)?\d+(?:[.,:]\d+)*(?:!(?=.))?        # A number, a time or a factorial
      | [[\p{L}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}]]+
      | [\p{S}()\[\]{}*/\\%#&@_-] | !(?==)               # What has a meaning in mathematics or code
    """,
    regex.VERBOSE | regex.VERSION1,
)


def normal_form(text: str) -> str:
    """Without letter case, Unicode form, spacing and the punctuation of prose. `2+3` and `2-3` stay apart."""
    if not text.isascii():
        text = regex.sub("[⁰¹²³⁴-⁹]+", r"^\g<0>", text.replace("´", "'"))
        text = regex.sub(r"[\p{Pd}−]", "-", unicodedata.normalize("NFKC", text))
    text = _DASH_BETWEEN_WORDS.sub(" ", _INVISIBLE.sub("", text.strip().casefold()))
    return " ".join(_PIECE.findall(text)) or text


def _hash(normal: str) -> int:
    return xxhash.xxh3_64_intdigest(normal.encode(errors="surrogatepass"))


def opening(chat: Chat) -> list[Message]:
    """What is said from the user's first turn up to the first answer."""
    from_user = itertools.dropwhile(lambda message: message["role"] != "user", chat["messages"])
    return list(itertools.takewhile(lambda message: message["role"] != "assistant", from_user))


def is_stock(openings: Hashes) -> NDArray[np.bool_]:
    _, group, sizes = np.unique(openings, return_inverse=True, return_counts=True)
    return sizes[group] > max(FEW_CHATS, STOCK_SHARE * len(openings))


def _hashes_of(chat: Chat) -> Iterator[int]:
    """Of its opening, of all that it asks, and of each later turn."""
    first = opening(chat)
    asked = [message for message in chat["messages"] if message["role"] not in ("assistant", "system")]
    opened = normal_form("\n".join(message["content"] for message in first))
    later = [normal_form(message["content"]) for message in asked[len(first) :]]
    # Where one stock question is all that the user says, its context stands in the system prompt.
    rest = later or [normal_form(message["content"]) for message in chat["messages"] if message["role"] == "system"]
    yield _hash(opened or json.dumps(chat))
    yield _hash(" ".join([opened, *rest]).strip() or json.dumps(chat))
    yield from (_hash(turn) for turn in later if turn.count(" ") >= SHORTEST_LATER_TURN - 1)


def held_out_hashes(chats: Iterable[Chat]) -> Hashes:
    return np.fromiter((one for chat in chats for one in itertools.islice(_hashes_of(chat), 2)), dtype=np.uint64)


def benchmark_hashes(items: Iterable[dict[str, Any]], texts: Sequence[str]) -> Hashes:
    """Of each item's question, also with its choices as a chat lists them, and of each text."""

    def questions() -> Iterator[str]:
        for item in items:
            yield item["question"]
            if "choices" in item:
                yield f"{item['question']}\n{Choices(item['choices'], []).listed()}"

    return np.fromiter((_hash(normal_form(text)) for text in [*questions(), *texts] if text), dtype=np.uint64)


def asks_any(chats: Iterable[Chat], prompts: Hashes, *, stock_too: bool = False) -> NDArray[np.bool_]:
    """For each chat, whether it asks one of these. A stock opening alone counts only with `stock_too`."""
    hashes = [list(_hashes_of(chat)) for chat in chats]
    counts = np.array([len(own) for own in hashes], dtype=np.int64)
    flat = np.fromiter(itertools.chain.from_iterable(hashes), dtype=np.uint64)
    starts = np.cumsum(counts) - counts
    found = np.isin(flat, prompts)
    if not stock_too:
        found[starts[is_stock(flat[starts])]] = False
    return np.bincount(np.repeat(np.arange(len(counts)), counts), found, len(counts)) > 0

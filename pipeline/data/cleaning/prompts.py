"""Tells whether two records ask the same prompt, however each is spelled, and collects the held-out prompts."""

import itertools
import json
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import xxhash
from numpy.typing import NDArray

from pipeline.config.data_roles import CHAT_SCHEMAS, Schema
from pipeline.data.documents import read_documents
from pipeline.data.schemas.choices import Choices
from pipeline.data.seeding import Hashes
from pipeline.tokenization.chat import Chat, Message

# A stock opening is one that many chats share, such as a greeting, so it doesn't identify a chat. "Many" means more
# than this number and more than this share.
STOCK_COUNT = 5
STOCK_SHARE = 0.005
SHORTEST_LATER_TURN = 4
"""In words. A shorter turn later in a chat, such as "Why?", means nothing by itself."""

_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}]|(?<=\p{L})['ʼ`](?=\p{L})|`|(?<=i)\u0307")
_BOLD = regex.compile(r"(?<!\S)\*\*(\p{L}[^*\n]*)\*\*(?!\w)")
_WORD_IN_BRACKETS = regex.compile(r"(?<![\w)])\((\p{L}{2,})\)")
_THOUSANDS = regex.compile(r"(?<!\d|\d[.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_PROSE_DASH = regex.compile(
    r"""(?<=\p{L}{2}) \s*-+\s* (?=\p{L}{2})              # well-known
      | (?<=\w) \s*-+\s* (?=\p{L}{4,}+(?!\())            # 5-year and e-mail, but not x - sin x or x - sqrt(2)
      | (?<=\p{L}{2}) (?:\s+-+\s+|-+) (?=[ai]\ \p{L}{2}) # a fruit - a red one
    """,
    regex.VERBOSE,
)
_PIECE = regex.compile(
    r"""[\p{Han}\p{Hiragana}\p{Katakana}]
      | (?:(?<!\w)\.)?\d+(?:[.,:]\d+)*                   # A number or a time
      | [[\p{L}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}]]+
      | [\p{S}()\[\]{}*/\\%#&@_-] | !(?==)               # What has a meaning in mathematics or code
      | (?<=\d|\b\p{L}) !(?![\s!"'”»]*$)                 # A factorial, unless it ends the text
      | (?<=(?<![\w'‘])\p{L}) '+ (?=\(|\ ?[=+-])         # A derivative: f'(x) or y'' = y
    """,
    regex.VERBOSE | regex.VERSION1,
)
_PLAIN = str.maketrans("’′⁄ı", "''/i")
"""Turkish has a dotless i, whose capital is the ordinary I."""


def normal_form(text: str) -> str:
    """The text without its case, Unicode form, spacing and prose punctuation. `2+3` and `2-3` stay apart."""
    if not text.isascii():
        text = regex.sub("[⁰¹²³⁴-⁹]+", r"^\g<0>", text.replace("´", "'"))
        text = regex.sub(r"[\p{Pd}−]", "-", unicodedata.normalize("NFKC", text)).translate(_PLAIN)
    text = _INVISIBLE.sub("", text.strip().casefold())
    text = _WORD_IN_BRACKETS.sub(r"\1", _BOLD.sub(r"\1", text))
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    text = _PROSE_DASH.sub(" ", text)
    return " ".join(_PIECE.findall(text)) or text


def unspaced(normal: str) -> str:
    """A normal form with spaces only around its numbers, so that `U.S.` equals `US` but `2 3` doesn't equal `23`."""
    return "".join(f" {piece} " if piece[-1].isdigit() else piece for piece in normal.split())


def _hash(normal: str) -> int:
    return xxhash.xxh3_64_intdigest(unspaced(normal).encode(errors="surrogatepass"))


def opening(chat: Chat) -> list[Message]:
    """The messages from the user's first turn up to the first answer."""
    from_user = itertools.dropwhile(lambda message: message["role"] != "user", chat["messages"])
    return list(itertools.takewhile(lambda message: message["role"] != "assistant", from_user))


def is_stock(openings: Hashes) -> NDArray[np.bool_]:
    _, group, sizes = np.unique(openings, return_inverse=True, return_counts=True)
    return sizes[group] > max(STOCK_COUNT, STOCK_SHARE * len(openings))


def _contents(messages: Iterable[Message]) -> list[str]:
    return [message["content"] for message in messages]


def _questions(chat: Chat) -> tuple[str, list[str], list[str]]:
    """A chat's opening, its later prompts, and its system prompts."""
    first = opening(chat)
    asked = [message for message in chat["messages"] if message["role"] not in ("assistant", "system")]
    system = [message for message in chat["messages"] if message["role"] == "system"]
    return "\n".join(_contents(first)), _contents(asked[len(first) :]), _contents(system)


def _hashes_of(chat: Chat) -> Iterator[int]:
    """The hashes of a chat's opening, of all that it asks, and of each later prompt."""
    first, later, system = _questions(chat)
    first = normal_form(first)
    later = list(map(normal_form, later))
    # If the user only asks one stock question, then its context is in the system prompt.
    context = later or list(map(normal_form, system))
    yield _hash(first or json.dumps(chat))
    yield _hash(" ".join([first, *context]).strip() or json.dumps(chat))
    yield from (_hash(turn) for turn in later if turn.count(" ") >= SHORTEST_LATER_TURN - 1)


class Example(NamedTuple):
    """A chat or a benchmark item as plain text, in the form in which documents are searched for it."""

    prompt: str
    answer: str = ""
    rest: str = ""
    """Its other text, such as the system prompt and the later turns."""
    is_stock: bool = False
    """Many records have this prompt, so only the answer tells them apart."""

    @classmethod
    def of_chat(cls, chat: Chat, *, has_stock_opening: bool = False) -> "Example":
        first, later, system = _questions(chat)
        answers = _contents(message for message in chat["messages"] if message["role"] == "assistant")
        context = (later or system) if has_stock_opening else []
        # A stock opening with later prompts is answered in the end by the last answer.
        answer = "".join(answers[-1:] if context else answers[:1])
        rest = [text for text in _contents(chat["messages"]) if text not in (first, answer, *context)]
        return cls("\n".join([first, *context]), answer, "\n".join(rest), has_stock_opening and not later)


def benchmark_records(paths: Iterable[Path]) -> Iterator[list[str]]:
    """The strings of each record that was read with the schema `benchmark`. Plain text is taken line by line."""
    for document in itertools.chain.from_iterable(map(read_documents, paths)):
        try:
            strings = json.loads(document.text) if document.text[0] == "[" else None
        except ValueError:
            strings = None
        if strings is None:
            yield from ([line] for line in document.text.split("\n"))
        else:
            yield list(map(str, strings))


class HeldOutPrompts:
    """The prompts of validation or test records, which no stage may train on."""

    def __init__(self) -> None:
        self.of_chats: list[int] = []
        """Two hashes for each chat: of its opening, and of all that it asks."""
        self.of_benchmarks: list[int] = []
        """The hashes of benchmark questions. They count even where they are the stock opening of training chats."""
        self._chats: list[Chat] = []
        self._benchmark_examples: list[Example] = []

    def add_chats(self, chats: Iterable[Chat]) -> None:
        for chat in chats:
            self._chats.append(Chat(messages=chat["messages"]))
            self.of_chats += itertools.islice(_hashes_of(chat), 2)

    def _add_question(self, question: str, answers: Sequence[str] = (), rest: str = "") -> None:
        if question.strip():
            self.of_benchmarks.append(_hash(normal_form(question)))
            self._benchmark_examples += [Example(question, answer, rest) for answer in answers or [""]]

    def _add_task_item(self, item: dict[str, Any]) -> None:
        question = item["question"]
        if "choices" not in item:
            self._add_question(question, item["answers"])
            return
        choices = item["choices"]
        self._add_question(question, [choices[item["answer"]]], "\n".join(choices))
        # A chat lists the choices with letters, and a document in any way.
        self.of_benchmarks.append(_hash(normal_form(f"{question}\n{Choices(choices, []).listed()}")))
        self._benchmark_examples.append(Example("\n".join([question, *choices])))

    def add_files(self, paths: Sequence[Path], schema: Schema) -> None:
        """`paths` are files of documents that were read with this schema."""
        records = (json.loads(document.text) for path in paths for document in read_documents(path))
        if schema in CHAT_SCHEMAS:
            self.add_chats(records)
        elif schema == "task":
            for item in records:
                self._add_task_item(item)
        else:
            for strings in benchmark_records(paths):
                # The columns are unknown, but two strings are probably a question and its answer.
                self._add_question("".join(strings[:1]), strings[1:] if len(strings) == 2 else ())
                for string in strings[1:]:
                    self._add_question(string)

    def examples(self, stock_openings: Container[int]) -> Iterator[Example]:
        """`stock_openings` are the hashes of those that the training records have."""
        yield from self._benchmark_examples
        openings = self.of_chats[::2]
        stock_here = is_stock(np.array(openings, dtype=np.uint64))
        for chat, own, is_common in zip(self._chats, openings, stock_here.tolist(), strict=True):
            yield Example.of_chat(chat, has_stock_opening=is_common or own in stock_openings)


class PromptHashes:
    """The hashes of what each of many chats asks."""

    def __init__(self, chats: Iterable[Chat]) -> None:
        hashes = [list(_hashes_of(chat)) for chat in chats]
        counts = np.array([len(own) for own in hashes], dtype=np.int64)
        self._hashes = np.fromiter(itertools.chain.from_iterable(hashes), dtype=np.uint64)
        self._owners = np.repeat(np.arange(len(counts)), counts)
        self._count = len(counts)
        openings = np.cumsum(counts) - counts
        self._stock = openings[is_stock(self._hashes[openings])]
        """The positions of the stock openings in `_hashes`."""

    def stock_openings(self) -> list[int]:
        return list(map(int, np.unique(self._hashes[self._stock])))

    def asks_any(self, prompts: HeldOutPrompts) -> NDArray[np.bool_]:
        """For each chat, whether it asks one of these prompts."""
        found = np.isin(self._hashes, np.array(prompts.of_chats, dtype=np.uint64))
        found[self._stock] = False
        found |= np.isin(self._hashes, np.array(prompts.of_benchmarks, dtype=np.uint64))
        return np.bincount(self._owners, found, self._count) > 0

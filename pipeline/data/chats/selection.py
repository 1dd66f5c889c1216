"""Which records of a data role are trained on, which are held out, and why the others are dropped."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.config.data import ChatCleanSettings, ChatSettings, OverlapSettings
from pipeline.data.cleaning.contamination import Contamination
from pipeline.data.cleaning.fingerprints import Fingerprints
from pipeline.data.cleaning.passages import PassageFinder
from pipeline.data.cleaning.prompts import Example, HeldOutPrompts, PromptHashes, is_stock, opening
from pipeline.data.cleaning.verdicts import Verdict, deduplicate
from pipeline.data.documents import Document, read_batches, read_documents
from pipeline.data.seeding import Hashes, stream_seed
from pipeline.tokenization.chat import Chat, Message

SEARCH_BATCH = 20_000
"""How many training records the validation text is searched for at a time, which bounds the memory."""


def _prose(stored: str) -> str:
    """The text of a stored chat, without its system prompt and its JSON."""
    messages = json.loads(stored)["messages"]
    calls = [call["arguments"] for message in messages for call in message.get("tool_calls", [])]
    return "\n".join([message["content"] for message in messages if message["role"] != "system"] + calls)


def _ranks(chat: Chat, salt: int) -> tuple[int, int]:
    """Two seeded hashes of a chat, by which it is split: of its opening, and of all but the assistant's turns."""

    def rank(messages: list[Message]) -> int:
        words = " ".join(message["content"] for message in messages).casefold().split()
        return xxhash.xxh3_64_intdigest((" ".join(words) or json.dumps(chat)).encode(), salt)

    return rank(opening(chat)), rank([message for message in chat["messages"] if message["role"] != "assistant"])


def _lowest(ranks: Hashes, data: ChatSettings) -> NDArray[np.bool_]:
    """Chooses the prompts whose hash is below a fixed threshold, so that new chats move no old one across the split.

    At least one prompt is chosen, and never all.
    """
    prompts, counts = np.unique(ranks, return_counts=True)
    below = int(np.searchsorted(prompts, np.uint64(data.chat_validation_fraction * 2**64)))
    within_cap = int(np.searchsorted(np.cumsum(counts), data.max_validation_chats, side="right"))
    return np.isin(ranks, prompts[: min(max(1, min(below, within_cap)), len(prompts) - 1)])


@dataclass(frozen=True)
class Selection:
    sources: Sequence[Path]
    named: Sequence[Path]
    """The files of validation records that the config names, such as `data.chat_validation`."""
    verdicts: list[NDArray[np.uint8]]
    """For each source, the verdict on each record."""

    @classmethod
    def deduplicated(
        cls, sources: Sequence[Path], named: Sequence[Path], rules: ChatCleanSettings, work: Path
    ) -> "Selection":
        work.mkdir(exist_ok=True)
        fingerprints = [
            Fingerprints.write(work / str(index), read_batches(path), minhash=rules.near_duplicates, prose=_prose)
            for index, path in enumerate([*sources, *named])
        ]
        return cls(sources, named, deduplicate(fingerprints[: len(sources)], fingerprints[len(sources) :], rules, work))

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for index, verdicts in enumerate(self.verdicts):
            np.save(folder / f"{index}.npy", verdicts)

    @classmethod
    def load(cls, sources: Sequence[Path], named: Sequence[Path], folder: Path) -> "Selection":
        return cls(sources, named, [np.load(folder / f"{index}.npy") for index in range(len(sources))])

    def documents(self, verdict: Verdict) -> Iterator[tuple[int, Document]]:
        """The records with this verdict, each with its source's index. The `named` files count after the sources."""
        for index, (path, own) in enumerate(zip(self.sources, self.verdicts, strict=True)):
            for document in itertools.compress(read_documents(path), own == verdict):
                yield index, document
        for index, path in enumerate(self.named if verdict == Verdict.VALIDATION else (), len(self.sources)):
            for document in read_documents(path):
                yield index, document

    def chats(self, verdict: Verdict) -> Iterator[Chat]:
        return (json.loads(document.text) for _, document in self.documents(verdict))

    def count(self, verdict: Verdict) -> int:
        return sum(int((own == verdict).sum()) for own in self.verdicts)

    def _mark(self, chosen: NDArray[np.bool_], verdict: Verdict) -> None:
        """`chosen` has a flag for each record that is still meant for training."""
        for own in self.verdicts:
            remaining = np.flatnonzero(own == Verdict.TRAIN)
            own[remaining[chosen[: len(remaining)]]] = verdict
            chosen = chosen[len(remaining) :]

    def split_off_validation(self, data: ChatSettings) -> None:
        salt = stream_seed(data.seed, "held-out chats")
        ranks = np.fromiter((_ranks(chat, salt) for chat in self.chats(Verdict.TRAIN)), dtype=(np.uint64, 2))
        if len(ranks):
            openings: Hashes = ranks[:, 0]
            wholes: Hashes = ranks[:, 1]
            self._mark(_lowest(np.where(is_stock(openings), wholes, openings), data), Verdict.VALIDATION)

    def _all_verdicts(self) -> NDArray[np.uint8]:
        return np.concatenate(self.verdicts)

    @cached_property
    def _prompts(self) -> tuple[NDArray[np.bool_], PromptHashes]:
        """Which records were meant for training when this was first used, and their hashes, which are slow to make."""
        return self._all_verdicts() == Verdict.TRAIN, PromptHashes(self.chats(Verdict.TRAIN))

    def stock_openings(self) -> list[int]:
        return self._prompts[1].stock_openings()

    def drop_prompts(self, prompts: HeldOutPrompts, verdict: Verdict) -> None:
        """Drops the training records that ask one of these prompts."""
        is_hashed, hashes = self._prompts
        is_training = self._all_verdicts()[is_hashed] == Verdict.TRAIN
        self._mark(hashes.asks_any(prompts)[is_training], verdict)

    def _training_batches(self) -> Iterator[list[str]]:
        records = (document.text for _, document in self.documents(Verdict.TRAIN))
        while batch := list(itertools.islice(records, SEARCH_BATCH)):
            yield batch

    def drop_validation_text(self, texts: Sequence[str], rules: OverlapSettings) -> None:
        """Drops the training records that these documents contain with their answers, or that repeat much of one."""
        if not texts:
            return
        contamination = Contamination(texts, [], rules)
        contamination.ignore_stock_wording(list(map(_prose, batch)) for batch in self._training_batches())
        found = np.zeros(self.count(Verdict.TRAIN), dtype=bool)
        for start, batch in zip(itertools.count(0, SEARCH_BATCH), self._training_batches()):
            found[start : start + len(batch)] = contamination.verdicts(list(map(_prose, batch))) != Verdict.TRAIN
            finder = PassageFinder((Example.of_chat(json.loads(record)) for record in batch), needs_answer=True)
            found[[start + passage.example for passage in finder.find(texts)]] = True
        self._mark(found, Verdict.IN_VALIDATION_TEXT)

    def drop_overlaps(self, benchmarks: list[str], rules: ChatCleanSettings) -> None:
        """Drops the training records that share n-grams with the validation records or with a benchmark."""
        if not (rules.decontaminate or benchmarks):
            return
        held_out = [_prose(document.text) for _, document in self.documents(Verdict.VALIDATION)]
        contamination = Contamination(held_out, benchmarks, rules)
        for path, own in zip(self.sources, self.verdicts, strict=True):
            batches = ([_prose(document.text) for document in batch] for batch in read_batches(path))
            np.copyto(own, np.concatenate(list(map(contamination.verdicts, batches))), where=own == Verdict.TRAIN)

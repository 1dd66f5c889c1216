"""Cleans the chats, and holds some out by a hash of their prompt."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.config.data import ChatSettings
from pipeline.data.cleaning.contamination import Contamination
from pipeline.data.cleaning.fingerprints import Fingerprints
from pipeline.data.cleaning.verdicts import Verdict, judge
from pipeline.data.documents import Document, read_batches, read_documents
from pipeline.data.seeding import stream_seed
from pipeline.tokenization.chat import Chat, Message

# An opening that more chats have than both of these says nothing of what they ask.
FEW_CHATS = 5
STOCK_SHARE = 0.005


def _prose(stored: str) -> str:
    messages = json.loads(stored)["messages"]
    calls = [call["arguments"] for message in messages for call in message.get("tool_calls", [])]
    return "\n".join([message["content"] for message in messages if message["role"] != "system"] + calls)


def _hash(messages: Iterable[Message], chat: Chat, salt: int) -> int:
    words = " ".join(message["content"] for message in messages).casefold().split()
    return xxhash.xxh3_64_intdigest((" ".join(words) or json.dumps(chat)).encode(), salt)


def _prompt_hashes(chat: Chat, salt: int) -> tuple[int, int]:
    """Of what the user says before the first answer, and of all that the assistant doesn't say."""
    from_user = itertools.dropwhile(lambda message: message["role"] != "user", chat["messages"])
    opening = itertools.takewhile(lambda message: message["role"] != "assistant", from_user)
    whole = (message for message in chat["messages"] if message["role"] != "assistant")
    return _hash(opening, chat, salt), _hash(whole, chat, salt)


def prompt_hashes(chats: Iterable[Chat], seed: int) -> NDArray[np.uint64]:
    """[chats, 2]"""
    salt = stream_seed(seed, "held-out chats")
    return np.fromiter((_prompt_hashes(chat, salt) for chat in chats), dtype=(np.uint64, 2))


def _questions(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Chats that ask the same must be on one side. The opening tells, unless it is a greeting or a stock task."""
    openings, wholes = hashes.T
    _, group, sizes = np.unique(openings, return_inverse=True, return_counts=True)
    return np.where(sizes[group] > max(FEW_CHATS, STOCK_SHARE * len(hashes)), wholes, openings)


def share_prompts(chats: Iterable[Chat], held_out: Iterable[Chat], seed: int) -> NDArray[np.bool_]:
    """For each chat, whether it asks what a held-out one does."""
    return np.isin(_questions(prompt_hashes(chats, seed)), prompt_hashes(held_out, seed))


def _hold_out(hashes: NDArray[np.uint64], data: ChatSettings) -> NDArray[np.bool_]:
    """The prompts below a fixed threshold, so that adding chats moves none across: at least one, and never all."""
    prompts, counts = np.unique(hashes, return_counts=True)
    below = int(np.searchsorted(prompts, np.uint64(data.chat_validation_fraction * 2**64)))
    within_cap = int(np.searchsorted(np.cumsum(counts), data.max_validation_chats, side="right"))
    return np.isin(hashes, prompts[: min(max(1, min(below, within_cap)), len(prompts) - 1)])


@dataclass(frozen=True)
class Selection:
    sources: Sequence[Path]
    named: Sequence[Path]
    verdicts: list[NDArray[np.uint8]]
    """Of each source's chats."""

    def documents(self, verdict: Verdict) -> Iterator[tuple[int, Document]]:
        """With the index of the source. The user's own held-out chats follow the sources."""
        for index, (path, own) in enumerate(zip(self.sources, self.verdicts, strict=True)):
            for document in itertools.compress(read_documents(path), own == verdict):
                yield index, document
        for index, path in enumerate(self.named if verdict == Verdict.VALIDATION else (), len(self.sources)):
            for document in read_documents(path):
                yield index, document

    def chats(self, verdict: Verdict) -> Iterator[Chat]:
        return (json.loads(document.text) for _, document in self.documents(verdict))

    def prompt_hashes(self, verdict: Verdict, seed: int) -> NDArray[np.uint64]:
        return prompt_hashes(self.chats(verdict), seed)

    def mark(self, chosen: NDArray[np.bool_], verdict: Verdict) -> None:
        """`chosen` has a flag for each chat that is still meant for training."""
        for own in self.verdicts:
            remaining = np.flatnonzero(own == Verdict.TRAIN)
            own[remaining[chosen[: len(remaining)]]] = verdict
            chosen = chosen[len(remaining) :]

    def leave_out(self, held_out: Iterable[Chat], seed: int) -> None:
        """Another stage holds these out, so this one must not train on their prompts."""
        self.mark(share_prompts(self.chats(Verdict.TRAIN), held_out, seed), Verdict.PROMPT_HELD_OUT_ELSEWHERE)


def select(
    sources: Sequence[Path],
    named: Sequence[Path],
    benchmarks: list[str],
    data: ChatSettings,
    work: Path,
    *,
    ranked: bool = False,
) -> Selection:
    """`ranked` is as in `judge`."""
    rules = data.chat_clean
    prints = [
        Fingerprints.write(work / str(index), read_batches(path), minhash=rules.near_duplicates, prose=_prose)
        for index, path in enumerate([*sources, *named])
    ]
    verdicts = judge(prints[: len(sources)], prints[len(sources) :], rules, work, ranked=ranked)
    selection = Selection(sources, named, verdicts)
    if not named and len(hashes := selection.prompt_hashes(Verdict.TRAIN, data.seed)):
        selection.mark(_hold_out(_questions(hashes), data), Verdict.VALIDATION)
    if rules.decontaminate or benchmarks:
        held_out = [_prose(json.dumps(chat)) for chat in selection.chats(Verdict.VALIDATION)]
        contamination = Contamination(held_out, benchmarks, rules)
        for path, own in zip(sources, selection.verdicts, strict=True):
            found = [
                contamination.verdicts([_prose(document.text) for document in batch]) for batch in read_batches(path)
            ]
            np.copyto(own, np.concatenate(found), where=own == Verdict.TRAIN)
    return selection

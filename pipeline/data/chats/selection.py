"""Cleans the chats, and holds some out by a hash of their prompt."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.config.data import DataSettings
from pipeline.data.cleaning.contamination import Contamination
from pipeline.data.cleaning.fingerprints import Fingerprints
from pipeline.data.cleaning.verdicts import Verdict, judge
from pipeline.data.documents import read_batches, read_documents
from pipeline.data.seeding import stream_seed
from pipeline.tokenization.chat import Chat


def _prose(stored: str) -> str:
    messages = json.loads(stored)["messages"]
    calls = [call["arguments"] for message in messages for call in message.get("tool_calls", [])]
    return "\n".join([message["content"] for message in messages if message["role"] != "system"] + calls)


def _prompt_hash(chat: Chat, salt: int) -> int:
    """Of what the user says before the first answer, so that one question is never on both sides."""
    from_user = itertools.dropwhile(lambda message: message["role"] != "user", chat["messages"])
    opening = itertools.takewhile(lambda message: message["role"] != "assistant", from_user)
    words = " ".join(message["content"] for message in opening).casefold().split()
    return xxhash.xxh3_64_intdigest((" ".join(words) or json.dumps(chat)).encode(), salt)


def _hold_out(hashes: NDArray[np.uint64], data: DataSettings) -> NDArray[np.bool_]:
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

    def chats(self, verdict: Verdict) -> Iterator[tuple[int, Chat]]:
        """With the index of the source. The user's own held-out chats follow the sources."""
        for index, (path, own) in enumerate(zip(self.sources, self.verdicts, strict=True)):
            for document in itertools.compress(read_documents(path), own == verdict):
                yield index, json.loads(document.text)
        for index, path in enumerate(self.named if verdict == Verdict.VALIDATION else (), len(self.sources)):
            for document in read_documents(path):
                yield index, json.loads(document.text)


def select(
    sources: Sequence[Path], named: Sequence[Path], benchmarks: list[str], data: DataSettings, work: Path
) -> Selection:
    rules = data.chat_clean
    prints = [
        Fingerprints.write(work / str(index), read_batches(path), minhash=rules.near_duplicates, prose=_prose)
        for index, path in enumerate([*sources, *named])
    ]
    selection = Selection(sources, named, judge(prints[: len(sources)], prints[len(sources) :], rules, work))
    if not named:
        salt = stream_seed(data.seed, "held-out chats")
        hashes = np.fromiter((_prompt_hash(chat, salt) for _, chat in selection.chats(Verdict.TRAIN)), dtype=np.uint64)
        held = _hold_out(hashes, data) if len(hashes) else np.zeros(0, dtype=bool)
        for own in selection.verdicts:
            remaining = np.flatnonzero(own == Verdict.TRAIN)
            own[remaining[held[: len(remaining)]]] = Verdict.VALIDATION
            held = held[len(remaining) :]
    if rules.decontaminate or benchmarks:
        held_out = [_prose(json.dumps(chat)) for _, chat in selection.chats(Verdict.VALIDATION)]
        contamination = Contamination(held_out, benchmarks, rules)
        for path, own in zip(sources, selection.verdicts, strict=True):
            found = [
                contamination.verdicts([_prose(document.text) for document in batch]) for batch in read_batches(path)
            ]
            np.copyto(own, np.concatenate(found), where=own == Verdict.TRAIN)
    return selection

"""The seeded, capped sample of the training text or chats that a tokenizer learns from."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import xxhash

from pipeline.config.answers import AnswerFormat
from pipeline.data.answers.json_values import key_phrases
from pipeline.data.answers.spelling import spelled_answer, spelled_chat
from pipeline.data.documents import read_batches, total_bytes
from pipeline.data.seeding import stream_seed
from pipeline.tokenization.base import Corpus
from pipeline.tokenization.chat import Chat, is_trained, message_pieces

_SPACE_BEFORE_WORD = re.compile(r" (?=\w)")
FEWEST_USES = 5


def _sampled(read: Callable[[], Iterable[list[str]]], size: int, seed: int, threads: int) -> Corpus:
    def sample(limit: int) -> Iterator[list[str]]:
        # A text's own hash decides, so the sample doesn't depend on how the corpus is sharded.
        threshold = 2**64 * limit / max(size, 1)
        salt = stream_seed(seed, "tokenizer sample")
        for batch in read():
            yield [text for text in batch if xxhash.xxh3_64_intdigest(text.encode(), salt) < threshold]

    return Corpus(size, sample, threads)


def corpus_of(shards: Sequence[Path], seed: int, threads: int) -> Corpus:
    def read() -> Iterator[list[str]]:
        return ([document.text for document in batch] for shard in shards for batch in read_batches(shard))

    return _sampled(read, sum(map(total_bytes, shards)), seed, threads)


def _phrases(chats: Iterable[Chat], answers: AnswerFormat) -> list[str]:
    """The labels, or the keys of JSON with their punctuation. A model learns them faster if each is one token."""
    if not answers.is_structured:
        return []
    texts = (spelled_answer(one["content"], answers) for chat in chats for one in chat["messages"] if is_trained(one))
    counts = Counter(texts if answers.labels else (phrase for text in texts for phrase in key_phrases(text)))
    return [phrase for phrase, count in counts.most_common() if answers.labels or count >= FEWEST_USES]


def corpus_of_chats(chats: Callable[[], Iterable[Chat]], answers: AnswerFormat, seed: int, threads: int) -> Corpus:
    """For JSON, no token joins a space to a word. A value then has the same tokens in the prompt and in quotes."""

    def read() -> Iterator[list[str]]:
        for chat in chats():
            messages = spelled_chat(chat, answers)["messages"]
            texts = [text for one in messages for text in (one["role"], *message_pieces(one, True))]
            yield [word for text in texts for word in _SPACE_BEFORE_WORD.split(text)] if answers.schema else texts

    corpus = _sampled(read, sum(len(text.encode()) for texts in read() for text in texts), seed, threads)
    return replace(corpus, phrases=_phrases(chats(), answers))

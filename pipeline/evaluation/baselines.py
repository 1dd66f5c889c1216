"""What a score would be without a trained model: with a compressor, untrained weights, or always the same answer."""

import lzma
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pipeline.config.families import FOREIGN_FAMILY
from pipeline.data.batch import IGNORE
from pipeline.data.batches import PackedChats
from pipeline.data.seeding import stream_seed
from pipeline.evaluation.answers import before_stop
from pipeline.evaluation.held_out import evenly_spaced
from pipeline.evaluation.likelihood import score_documents
from pipeline.generation.text import content_of
from pipeline.models.base import build_model
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import TokenIds, Tokenizer, token_ids_of

XZ_DICTIONARY = (2**12, 2**26)
"""The least that LZMA takes, and that of `xz -9`."""
UNTRAINED_TOKENS = 4096
"""Untrained weights lose nearly the same on every token, so few tell their mean."""
MOST_COUNTED_TOKENS = 2**21


def xz_bits_per_byte(texts: Iterable[bytes], size: int) -> float:
    """`xz -9e` on all `size` bytes as one stream, without its file's header and checksum."""
    least, most = XZ_DICTIONARY
    dictionary = min(max(size, least), most)  # A larger one than the text only costs memory.
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "dict_size": dictionary}]
    compressor = lzma.LZMACompressor(lzma.FORMAT_RAW, filters=filters)
    compressed = sum(len(compressor.compress(text)) for text in texts) + len(compressor.flush())
    return 8 * compressed / size


def _first_tokens(documents: Iterable[tuple[TokenIds, int]], count: int) -> Iterator[tuple[TokenIds, int]]:
    for tokens, size in documents:
        yield tokens[:count], size
        count -= len(tokens)
        if count <= 0:
            return


def untrained_loss(saved: SavedModel, documents: Iterable[tuple[TokenIds, int]], seq_len: int, seed: int) -> float:
    """Nats per token of the model's shape with new weights. An even guess stands in where snakelm didn't build it."""
    if saved.model.settings.arch == FOREIGN_FAMILY:
        return math.log(saved.tokenizer.vocab_size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(stream_seed(seed, "initial weights"))
        model = build_model(saved.model.settings, saved.tokenizer)
    untrained = replace(saved, model=model.to(saved.model.device).eval())
    return float(score_documents(untrained, _first_tokens(documents, UNTRAINED_TOKENS), seq_len)["loss"])


def _last_answers(rows: PackedChats, index: int) -> Iterator[TokenIds]:
    """The last run of trained tokens of each chat in a row."""
    row = rows.fetch([index], [0], 1)
    assert row.documents is not None
    targets, chats = row.targets[0], row.documents[0]
    trained = np.flatnonzero(token_ids_of(targets) != IGNORE)
    turns = np.split(trained, np.flatnonzero(np.diff(trained) > 1) + 1)
    yield from {chats[turn[0]]: targets[turn] for turn in turns if len(turn)}.values()


def commonest_answer(tokenizer: Tokenizer, chats: Path) -> str:
    """Of the training chats, which is all that a model could learn it from."""
    rows = PackedChats.of(chats, "train")
    counted = evenly_spaced(len(rows), max(1, MOST_COUNTED_TOKENS // rows.length))
    answers = (before_stop(tokenizer, answer) for index in counted for answer in _last_answers(rows, index))
    [(answer, _)] = Counter(content_of(tokenizer, answer).strip() for answer in answers).most_common(1)
    return answer

"""`kind: bpe`: trains a byte-level BPE on the user's text."""

import logging
import math
import os
from collections import Counter

import regex

from pipeline.config.tokenizers import BpeSettings
from pipeline.tokenization.base import MARKERS, Corpus
from pipeline.tokenization.ranks import PATTERNS, RankTokenizer, can_be_phrase, load, token_to_bytes
from pipeline.tokenization.transformers_files import any_of

__all__ = ["build", "load"]

log = logging.getLogger(__name__)

PROBE_BYTES = 2_000_000
COVERED = 0.99
# The trainer takes up to 150 bytes of memory for each byte of its distinct words.
MOST_DISTINCT_BYTES = 5_000_000
LONG_WORD_BYTES = 16
BYTES_PER_ID = 800
LEAST_IDS = 256 + len(MARKERS)


def vocabulary_for(corpus_bytes: int, characters: int = 0, most_ids: int | None = None) -> int:
    """The automatic vocabulary size: the power of two nearest to 2·√bytes, such as 8,192 for 20 MB.

    The further tokens of a larger vocabulary would be too rare to learn. It always has room for the text's common
    non-ASCII `characters`, and as many tokens again for their byte pairs and for words.

    A time budget sets `most_ids`. Such a run repeats little text many times, and a smaller vocabulary overfits less.
    """
    for_size = 1 + round(math.log2(max(corpus_bytes, 1)) / 2)
    if most_ids:
        for_size = min(for_size, round(math.log2(min(most_ids, max(corpus_bytes, 1) / BYTES_PER_ID))))
    for_characters = math.ceil(math.log2(LEAST_IDS + 2 * characters))
    return int(2 ** min(15, max(for_size, for_characters)))


def _common_characters(text: str) -> int:
    """Counts the non-ASCII characters among the most frequent ones, which together make up 99% of the text."""
    uncovered = COVERED * len(text)
    found = 0
    for character, count in Counter(text).most_common():
        if uncovered <= 0:
            break
        uncovered -= count
        found += not character.isascii()
    return found


def _pattern_for(probe: str) -> str:
    """Chooses the pre-tokenisation pattern.

    The two differ only on combining marks, and more tools know the older one.
    """
    return PATTERNS["qwen35" if regex.search(r"\p{M}", probe) else "qwen2"]


def _sample_bytes(probe: str, pattern: str, wanted: int) -> int:
    """How much text to train on. A text without spaces gets less, since its long, unique "words" fill the memory."""
    words = Counter(regex.findall(pattern, probe))
    sizes = (len(word.encode()) for word, count in words.items() if count == 1)
    share = sum(size for size in sizes if size > LONG_WORD_BYTES) / max(1, len(probe.encode()))
    return int(min(wanted, MOST_DISTINCT_BYTES / share) if share else wanted)


def build(settings: BpeSettings, corpus: Corpus) -> RankTokenizer:
    os.environ.setdefault("RAYON_NUM_THREADS", str(corpus.threads))
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

    probe = "\n".join(text for batch in corpus.sample(PROBE_BYTES) for text in batch)
    size = settings.vocab_size
    if size == "auto":
        size = vocabulary_for(corpus.size, _common_characters(probe), corpus.most_ids)
    pattern = _pattern_for(probe)
    wanted = int(settings.sample_mb * 1e6)
    sample_bytes = _sample_bytes(probe, pattern, wanted) if corpus.size > MOST_DISTINCT_BYTES else wanted
    if sample_bytes < min(corpus.size, wanted):
        log.info(
            f"the text has few spaces, so the tokenizer is trained on {sample_bytes / 1e6:.2g} MB "
            "to stay within 1 GB of memory"
        )
    phrases = [text for text in corpus.phrases if can_be_phrase(text, pattern)][: (size - LEAST_IDS) // 2]
    merged_size = size - len(MARKERS) - len(phrases)
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=merged_size,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    batches = corpus.sample(sample_bytes)
    if phrases:
        phrase = any_of(phrases)
        batches = ([part for text in batch for part in phrase.split(text)] for batch in batches)
    learner.train_from_iterator(batches, trainer)
    ranks = {token_to_bytes(token): rank for token, rank in learner.get_vocab().items()}
    spare = range(len(ranks), merged_size)
    if settings.fill:
        ranks |= {b"\xff%d" % rank: rank for rank in spare}  # No UTF-8 text has the byte 0xFF.
    elif spare:
        log.info("the text has too few distinct words for a vocabulary of %s tokens", f"{size:,}")
    return RankTokenizer(
        settings.kind, ranks, pattern, phrases={text: len(ranks) + at for at, text in enumerate(phrases)}
    )

"""`kind: bpe`: learns merges from the user's text."""

import logging
import math
import os
from collections import Counter

import regex

from pipeline.config.tokenizers import BpeSettings
from pipeline.tokenization.base import MARKERS, Corpus
from pipeline.tokenization.ranks import PATTERNS, RankTokenizer, load, token_to_bytes

__all__ = ["build", "load"]

log = logging.getLogger(__name__)

PROBE_BYTES = 2_000_000
COVERED = 0.99
# The trainer takes up to 150 bytes of memory for each byte of its distinct words.
MOST_DISTINCT_BYTES = 5_000_000
LONG_WORD_BYTES = 16
BYTES_PER_ID = 800


def vocabulary_for(corpus_bytes: int, characters: int = 0, most_ids: int | None = None) -> int:
    """The power of two nearest to 2·√bytes: 8,192 for 20 MB. Rarer tokens would be seen too seldom to learn.

    But it has room for the common characters beyond ASCII, and as much again for their parts and for words.
    A time budget sets `most_ids`. It goes over little text many times, where fewer ids are harder to memorise.
    """
    for_size = 1 + round(math.log2(max(corpus_bytes, 1)) / 2)
    if most_ids:
        for_size = min(for_size, round(math.log2(min(most_ids, max(corpus_bytes, 1) / BYTES_PER_ID))))
    for_characters = math.ceil(math.log2(256 + len(MARKERS) + 2 * characters))
    return int(2 ** min(15, max(for_size, for_characters)))


def _common_characters(text: str) -> int:
    """How many beyond ASCII are among those that make up nearly all of it."""
    uncovered = COVERED * len(text)
    found = 0
    for character, count in Counter(text).most_common():
        if uncovered <= 0:
            break
        uncovered -= count
        found += not character.isascii()
    return found


def _pattern_for(probe: str) -> str:
    """The two split a text without combining marks alike, and more tools know the older one."""
    return PATTERNS["qwen35" if regex.search(r"\p{M}", probe) else "qwen2"]


def _sample_bytes(probe: str, pattern: str, wanted: int) -> int:
    """Fewer of a text without spaces, whose words are whole phrases that never come again."""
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
            f"the text has few spaces, so it learns from {sample_bytes / 1e6:.2g} MB to stay within 1 GB of memory"
        )
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(MARKERS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    learner.train_from_iterator(corpus.sample(sample_bytes), trainer)
    ranks = {token_to_bytes(token): rank for token, rank in learner.get_vocab().items()}
    spare = range(len(ranks), size - len(MARKERS))
    if settings.fill:
        ranks |= {b"\xff%d" % rank: rank for rank in spare}  # No UTF-8 holds that byte.
    elif spare:
        log.info("the text has too few distinct words for %s ids", f"{size:,}")
    return RankTokenizer(settings.kind, ranks, pattern)

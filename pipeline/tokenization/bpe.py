"""`kind: bpe`: learns merges from the user's text."""

import logging
import math
import os

from pipeline.config.tokenizers import BpeSettings
from pipeline.tokenization.base import MARKERS, Corpus
from pipeline.tokenization.ranks import PATTERNS, RankTokenizer, load, unspell

__all__ = ["build", "load"]

log = logging.getLogger(__name__)


def vocabulary_for(corpus_bytes: int) -> int:
    """The power of two nearest to 2·√bytes: 8,192 for 20 MB. Rarer tokens would be seen too seldom to learn."""
    return int(2 ** min(15, max(9, 1 + round(math.log2(max(corpus_bytes, 1)) / 2))))


def build(settings: BpeSettings, corpus: Corpus) -> RankTokenizer:
    os.environ.setdefault("RAYON_NUM_THREADS", str(corpus.threads))
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

    size = vocabulary_for(corpus.size) if settings.vocab_size == "auto" else settings.vocab_size
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PATTERNS["qwen2"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(MARKERS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    learner.train_from_iterator(corpus.sample(int(settings.sample_mb * 1e6)), trainer)
    ranks = {unspell(token): rank for token, rank in learner.get_vocab().items()}
    spare = range(len(ranks), size - len(MARKERS))
    if settings.fill:
        ranks |= {b"\xff%d" % rank: rank for rank in spare}  # No UTF-8 holds that byte.
    elif spare:
        log.info("the text has too few distinct words for %s ids", f"{size:,}")
    return RankTokenizer(settings.kind, ranks, PATTERNS["qwen2"])

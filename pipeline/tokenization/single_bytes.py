"""`kind: bytes`: a byte's id is its value."""

from pipeline.config.tokenizers import BytesSettings
from pipeline.tokenization.base import Corpus
from pipeline.tokenization.ranks import RankTokenizer, load

__all__ = ["build", "load"]


def build(settings: BytesSettings, corpus: Corpus) -> RankTokenizer:
    return RankTokenizer(settings.kind, {bytes([byte]): byte for byte in range(256)}, r"[\s\S]{1,64}")

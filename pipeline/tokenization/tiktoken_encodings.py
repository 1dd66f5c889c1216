"""`kind: tiktoken`: a named encoding, or a local ranks file."""

import base64
from pathlib import Path

import tiktoken.registry

from pipeline.config.base import suggestion
from pipeline.config.tokenizers import TiktokenSettings
from pipeline.errors import UserError
from pipeline.tokenization.base import Corpus
from pipeline.tokenization.ranks import PATTERNS, RankTokenizer, load

__all__ = ["build", "load"]


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Reads a ranks file. tiktoken's own reader caches by path, and so would miss an edit."""
    ranks = {}
    for number, line in enumerate(path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise UserError(f"{path}:{number}: expected a token in base64 and its rank") from None
    if any(bytes([byte]) not in ranks for byte in range(256)) or len(set(ranks.values())) < len(ranks):
        raise UserError(f"{path}: a ranks file needs each of the 256 bytes, and no rank twice")
    return ranks


def build(settings: TiktokenSettings, corpus: Corpus) -> RankTokenizer:
    if Path(settings.name).is_file():
        try:
            return RankTokenizer(
                settings.kind, _read_ranks(Path(settings.name)), PATTERNS.get(settings.pattern, settings.pattern)
            )
        except ValueError as error:
            raise UserError(f"tokenizer.pattern: {error}") from None
    names = tiktoken.list_encoding_names()
    if settings.name not in names:
        raise UserError(
            f"tokenizer.name: '{settings.name}' is neither a file nor an encoding. {suggestion(settings.name, names)}"
        )
    constructors = tiktoken.registry.ENCODING_CONSTRUCTORS
    assert constructors, "listing the names has loaded tiktoken's plugins"
    try:
        encoding = constructors[settings.name]()
    except OSError as error:
        raise UserError(
            f"tokenizer.name: cannot download the encoding '{settings.name}' ({type(error).__name__}). "
            "Without a network, name a local ranks file."
        ) from None
    return RankTokenizer(settings.kind, encoding["mergeable_ranks"], encoding["pat_str"], encoding["special_tokens"])

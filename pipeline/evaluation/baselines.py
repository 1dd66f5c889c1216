"""What a score would be without a trained model: with a compressor, untrained weights, or always the same answer."""

import lzma
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import torch

from pipeline.config.families import FOREIGN_FAMILY
from pipeline.config.metrics import TOKEN_LOSSES
from pipeline.config.outputs import ScoringSettings
from pipeline.data.batches import PackedChats
from pipeline.data.seeding import stream_seed
from pipeline.evaluation.answers import Answer, before_eos, exact_match
from pipeline.evaluation.held_out import EncodedDocument, HeldOut, evenly_spaced
from pipeline.evaluation.likelihood import loss_per_token
from pipeline.evaluation.packed_chats import chats_in_row
from pipeline.evaluation.text import TextLoss, document_outputs
from pipeline.generation.text import content_of
from pipeline.models.base import build_model
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import Tokenizer

XZ_MIN_DICTIONARY = 2**12
XZ_MAX_DICTIONARY = 2**26
"""That of `xz -9`."""
UNTRAINED_TOKENS = 4096
"""Untrained weights have nearly the same loss on every token, so a few tokens give their mean."""
MAX_COUNTED_TOKENS = 2**21
"""The commonest answer is counted in at most so many tokens of the training chats."""


@dataclass(frozen=True)
class EvalContext:
    """What a baseline is given besides the metric's items."""

    saved: SavedModel
    """The run's first model. A baseline is computed once for all models, so it must not depend on the weights."""
    held_out: HeldOut
    """The folder `held_out.chats` also has the training chats."""
    settings: ScoringSettings
    seed: int


def xz_bits_per_byte(context: EvalContext, losses: Sequence[TextLoss]) -> float | None:
    """`xz -9e` on the scored documents as one stream, without the file's header and checksum."""
    size = round(sum(loss.bytes for loss in losses))
    if not size:
        return None
    # A dictionary that is larger than the text only costs memory.
    dictionary = min(max(size, XZ_MIN_DICTIONARY), XZ_MAX_DICTIONARY)
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 9 | lzma.PRESET_EXTREME, "dict_size": dictionary}]
    compressor = lzma.LZMACompressor(lzma.FORMAT_RAW, filters=filters)
    texts = context.held_out.texts(context.saved.tokenizer, context.settings.max_documents)
    compressed = sum(len(compressor.compress(text)) for text in texts) + len(compressor.flush())
    return 8 * compressed / size


def _first_tokens(documents: Iterable[EncodedDocument], count: int) -> Iterator[EncodedDocument]:
    for document in documents:
        yield document._replace(token_ids=document.token_ids[:count])
        count -= len(document.token_ids)
        if count <= 0:
            return


def _untrained_loss(context: EvalContext) -> float:
    """Nats per token of the same architecture with random weights. For a Hub model it is that of a uniform guess."""
    saved = context.saved
    if saved.model.settings.arch == FOREIGN_FAMILY:
        return math.log(saved.tokenizer.vocab_size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(stream_seed(context.seed, "initial weights"))
        model = build_model(saved.model.settings, saved.tokenizer)
    untrained = replace(saved, model=model.to(saved.model.device).eval())
    documents = context.held_out.encoded(saved.tokenizer, context.settings.max_documents)
    outputs = document_outputs(untrained, _first_tokens(documents, UNTRAINED_TOKENS), context.settings.fixed_seq_len)
    return loss_per_token(outputs[TOKEN_LOSSES].items).value


def untrained_bits_per_byte(context: EvalContext, losses: Sequence[TextLoss]) -> float | None:
    size = sum(loss.bytes for loss in losses)
    if not size:
        return None
    return _untrained_loss(context) / math.log(2) * sum(loss.tokens for loss in losses) / size


@lru_cache(maxsize=1)  # The baseline and `samples.json` both ask for it.
def commonest_answer(tokenizer: Tokenizer, chats: Path) -> str:
    """The commonest last answer of the training chats. A model could learn it from nowhere else."""
    rows = PackedChats.of(chats, "train")
    counts: Counter[str] = Counter()
    for index in evenly_spaced(len(rows), max(1, MAX_COUNTED_TOKENS // rows.length)):
        for chat in chats_in_row(rows, index):
            answers = [token_ids for token_ids, trained in chat.runs() if trained]
            counts.update(content_of(tokenizer, before_eos(tokenizer, last)).strip() for last in answers[-1:])
    [(answer, _)] = counts.most_common(1)
    return answer


def commonest_answer_match_rate(context: EvalContext, answers: Sequence[Answer]) -> float | None:
    if not context.held_out.chats:
        return None
    commonest = commonest_answer(context.saved.tokenizer, context.held_out.chats)
    return sum(exact_match(commonest, answer.reference) for answer in answers) / len(answers)

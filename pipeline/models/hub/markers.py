"""Finds the markers of a chat that a model has never learnt, and gives them a start that a short run can finish.

A base model's vocabulary often has them already. But no text ever showed them, so their rows are all nearly the same,
and no small update can make one of them likelier than the others.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.models.hub.precision import widen_all_but_matrices
from pipeline.tokenization.chat import Chat, Message, render_parts
from pipeline.tokenization.foreign import ForeignTokenizer

log = logging.getLogger(__name__)

SAME_COSINE = 0.99
FEWEST_TWINS = 2
EMPTY_NORM = 1e-3
"""Of the median row's."""
BLANK_DISTANCE = 0.25
"""Of an added word's row from 0 or from the mean row, as a share of the median row's."""
WORST_RANK = 10
"""Of the end token after a whole answer, in a chat model."""
# Their shares in a new end of a turn. With more of the line break, answers stop after the colon before a list.
TEXT_END, LINE_BREAK = 0.45, 0.6
QUESTION = Message(role="user", content="What is the capital of Italy?")
ANSWER = Message(role="assistant", content="The capital of Italy is Rome.")


def _matrices(model: Any) -> list[Tensor]:
    return list(dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]))


def _untrained_rows(matrix_VD: Tensor, ids: list[int]) -> set[int]:
    matrix_VD = matrix_VD.float()
    norms_V = matrix_VD.norm(dim=1)
    cosines_MV = F.normalize(matrix_VD[ids], dim=1) @ matrix_VD.T / norms_V.clamp(min=1e-12)
    twins_M = (cosines_MV > SAME_COSINE).sum(1) - 1
    untrained_M = (twins_M >= FEWEST_TWINS) | (norms_V[ids] < EMPTY_NORM * norms_V.median())
    return {index for index, untrained in zip(ids, untrained_M.tolist(), strict=True) if untrained}


def _ends_answers(model: Any, tokenizer: ForeignTokenizer) -> bool:
    """The rows alone don't tell: after long training, a chat model's may still be much like the unused ones."""
    [rendered] = render_parts(tokenizer, Chat(messages=[QUESTION, ANSWER]))
    end = tokenizer.stop_ids(chat=True)[0]
    places = ((rendered.tokens == end) & rendered.trained).nonzero()[0]
    if not len(places):
        return False
    logits_V = model(input_ids=torch.from_numpy(rendered.tokens[None, : places[0]]), use_cache=False).logits[0, -1]
    return int((logits_V >= logits_V[end]).sum()) <= WORST_RANK


def _restart(matrix_VD: Tensor, tokenizer: ForeignTokenizer, ids: Collection[int], known: int) -> None:
    """The end of a turn starts between the end of a text and a line break, which both follow a whole answer.

    With the end of a text alone, the model would take the question for another document's. The other markers start
    near the mean of the `known` rows, where they take almost no probability.
    """
    stops = tokenizer.stop_ids(chat=True)
    text_end = next((index for index in stops if index < known and index not in ids), tokenizer.end_of_text)
    line_break = int(tokenizer.encode("\n")[-1])
    spread_D, mean_D = torch.std_mean(matrix_VD[:known].float(), 0)
    end_D = mean_D + TEXT_END * (matrix_VD[text_end] - mean_D) + LINE_BREAK * (matrix_VD[line_break] - mean_D)
    for index in ids:
        generator = torch.Generator().manual_seed(index)
        start_D = end_D if index == stops[0] else mean_D
        matrix_VD[index] = start_D + 0.1 * spread_D * torch.randn(len(mean_D), generator=generator)


@torch.no_grad()
def add_rows(model: Any, tokenizer: ForeignTokenizer) -> None:
    """For the ids that the model has none for."""
    known = model.get_input_embeddings().num_embeddings
    if tokenizer.vocab_size > known:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(tokenizer.vocab_size, mean_resizing=False)
        widen_all_but_matrices(model)  # The head may be a new layer.
        for matrix_VD in _matrices(model):
            _restart(matrix_VD, tokenizer, range(known, tokenizer.vocab_size), known)


def _blank_rows(matrix_VD: Tensor, ids: list[int]) -> set[int]:
    blank = _untrained_rows(matrix_VD, ids)
    for centred_VD in (matrix_VD, matrix_VD - matrix_VD.mean(0)):
        distances_V = centred_VD.norm(dim=1)
        blank.update(index for index in ids if distances_V[index] < BLANK_DISTANCE * distances_V.median())
    return blank


@torch.no_grad()
def prepare_words(model: Any, tokenizer: ForeignTokenizer, ids: Sequence[int]) -> None:
    """A blank row of an added token starts at the mean of its spelling, and the noise tells like spellings apart.

    From the mean row, a short run cannot make it likelier than the other tokens.
    """
    spellings = dict(zip(ids, tokenizer.spellings(ids), strict=True))
    for matrix_VD in _matrices(model):
        spread_D = matrix_VD.std(0)
        for index in _blank_rows(matrix_VD, list(ids)):
            noise_D = torch.randn(len(spread_D), generator=torch.Generator().manual_seed(index))
            matrix_VD[index] = matrix_VD[spellings[index]].mean(0) + spread_D * noise_D


@torch.no_grad()
def prepare_markers(model: Any, tokenizer: ForeignTokenizer) -> tuple[int, ...]:
    """Returns those that fine-tuning has yet to teach. A model that ends its answers has none, and stays as it is."""
    known = model.get_input_embeddings().num_embeddings
    markers = sorted(tokenizer.chat_markers())
    old = [index for index in markers if index < known]
    if tokenizer.template and old == markers and _ends_answers(model, tokenizer):
        return ()
    untrained: set[int] = set()
    # A marker that is only ever read has a trained row in the embedding, and none in the head.
    for matrix_VD in _matrices(model):
        own = _untrained_rows(matrix_VD, old)
        _restart(matrix_VD, tokenizer, own, known)
        untrained |= own
    if untrained:
        log.info(f"it has never learnt the markers {tokenizer.decode(sorted(untrained))}, so they get a new start")
    return tuple(markers)

"""Re-initialises the embeddings of special and added tokens that a model was never trained on.

A base model's vocabulary often has the chat template's special tokens ("markers"), such as `<|im_end|>`. But they never
occurred in its training text, so their rows are zero or nearly identical, and a short run cannot make one of them
likelier than the others.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.models.hub.precision import upcast_all_but_matrices
from pipeline.tokenization.chat import Chat, Message, render_parts
from pipeline.tokenization.foreign import ForeignTokenizer

log = logging.getLogger(__name__)

SAME_COSINE = 0.99
MIN_DUPLICATES = 2
EMPTY_NORM = 1e-3
"""A row counts as zero if its norm is below this share of the median row's."""
BLANK_DISTANCE = 0.25
"""An added token is untrained if its row is this near to 0 or to the mean row, relative to the median row."""
WORST_RANK = 10
"""A chat model ranks its EOS token at least this high after a complete answer."""
# The mix in a new end-of-turn embedding. With more of the newline, answers stop after the colon before a list.
END_OF_TEXT_WEIGHT = 0.45
NEWLINE_WEIGHT = 0.6
QUESTION = Message(role="user", content="What is the capital of Italy?")
ANSWER = Message(role="assistant", content="The capital of Italy is Rome.")


def _matrices(model: Any) -> list[Tensor]:
    return list(dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]))


def _untrained_rows(matrix_VD: Tensor, token_ids: list[int]) -> set[int]:
    """The token ids whose rows are zero, or nearly identical to several other rows."""
    matrix_VD = matrix_VD.float()
    norms_V = matrix_VD.norm(dim=1)
    cosines_MV = F.normalize(matrix_VD[token_ids], dim=1) @ matrix_VD.T / norms_V.clamp(min=1e-12)
    duplicates_M = (cosines_MV > SAME_COSINE).sum(1) - 1
    untrained_M = (duplicates_M >= MIN_DUPLICATES) | (norms_V[token_ids] < EMPTY_NORM * norms_V.median())
    return {index for index, untrained in zip(token_ids, untrained_M.tolist(), strict=True) if untrained}


def _ends_answers(model: Any, tokenizer: ForeignTokenizer) -> bool:
    """Whether the model already predicts its EOS token after an answer.

    The embeddings alone don't show that: a chat model's EOS row can still be very near the unused rows.
    """
    [rendered] = render_parts(tokenizer, Chat(messages=[QUESTION, ANSWER]))
    end = tokenizer.stop_ids(chat=True)[0]
    positions = ((rendered.tokens == end) & rendered.trained).nonzero()[0]
    if not len(positions):
        return False
    logits_V = model(input_ids=torch.from_numpy(rendered.tokens[None, : positions[0]]), use_cache=False).logits[0, -1]
    return int((logits_V >= logits_V[end]).sum()) <= WORST_RANK


def _reinitialize_rows(matrix_VD: Tensor, tokenizer: ForeignTokenizer, token_ids: Collection[int], known: int) -> None:
    """Initialises the end-of-turn token between end-of-text and newline, which both follow a complete answer.

    With end-of-text alone, the model would take the next question for a new document. The other tokens start near the
    mean of the first `known` rows, where they get almost no probability.
    """
    stops = tokenizer.stop_ids(chat=True)
    text_end = next((index for index in stops if index < known and index not in token_ids), tokenizer.end_of_text)
    line_break = int(tokenizer.encode("\n")[-1])
    spread_D, mean_D = torch.std_mean(matrix_VD[:known].float(), 0)
    end_D = (
        mean_D + END_OF_TEXT_WEIGHT * (matrix_VD[text_end] - mean_D) + NEWLINE_WEIGHT * (matrix_VD[line_break] - mean_D)
    )
    for index in token_ids:
        generator = torch.Generator().manual_seed(index)
        start_D = end_D if index == stops[0] else mean_D
        matrix_VD[index] = start_D + 0.1 * spread_D * torch.randn(len(mean_D), generator=generator)


@torch.no_grad()
def grow_embeddings(model: Any, tokenizer: ForeignTokenizer) -> None:
    """Adds embedding and head rows for the tokenizer's ids that the model has none for."""
    known = model.get_input_embeddings().num_embeddings
    if tokenizer.vocab_size > known:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(tokenizer.vocab_size, mean_resizing=False)
        upcast_all_but_matrices(model)  # The head may be a new layer.
        for matrix_VD in _matrices(model):
            _reinitialize_rows(matrix_VD, tokenizer, range(known, tokenizer.vocab_size), known)


def _blank_rows(matrix_VD: Tensor, token_ids: list[int]) -> set[int]:
    blank = _untrained_rows(matrix_VD, token_ids)
    for centred_VD in (matrix_VD, matrix_VD - matrix_VD.mean(0)):
        distances_V = centred_VD.norm(dim=1)
        blank.update(index for index in token_ids if distances_V[index] < BLANK_DISTANCE * distances_V.median())
    return blank


@torch.no_grad()
def prepare_words(model: Any, tokenizer: ForeignTokenizer, token_ids: Sequence[int]) -> None:
    """Initialises each untrained added token as the mean of the tokens that spell it, plus noise.

    The noise separates tokens with similar spellings. From the mean of all rows, a short run could not learn them.
    """
    spellings = dict(zip(token_ids, tokenizer.spellings(token_ids), strict=True))
    for matrix_VD in _matrices(model):
        spread_D = matrix_VD.std(0)
        for index in _blank_rows(matrix_VD, list(token_ids)):
            noise_D = torch.randn(len(spread_D), generator=torch.Generator().manual_seed(index))
            matrix_VD[index] = matrix_VD[spellings[index]].mean(0) + spread_D * noise_D


@torch.no_grad()
def prepare_markers(model: Any, tokenizer: ForeignTokenizer) -> tuple[int, ...]:
    """Re-initialises the chat's untrained special tokens, and returns the ids that fine-tuning must train.

    A model that already ends its answers is left unchanged, and has none.
    """
    known = model.get_input_embeddings().num_embeddings
    markers = sorted(tokenizer.chat_markers())
    old = [index for index in markers if index < known]
    if tokenizer.template and old == markers and _ends_answers(model, tokenizer):
        return ()
    untrained: set[int] = set()
    # A token that only occurs in prompts has a trained row in the embedding, and none in the head.
    for matrix_VD in _matrices(model):
        rows = _untrained_rows(matrix_VD, old)
        _reinitialize_rows(matrix_VD, tokenizer, rows, known)
        untrained |= rows
    if untrained:
        log.info(f"re-initialising the untrained special tokens {tokenizer.decode(sorted(untrained))}")
    return tuple(markers)

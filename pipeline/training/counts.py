"""Counts of a run's tokens, and the initial weights that follow from them.

Gradient descent spends the first few hundred steps on learning which token follows which. Counts give that in a
second. Only batches that the run will train on are counted, so it sees no text beyond its budget.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batch import IGNORE
from pipeline.data.batches import Batches
from pipeline.data.seeding import stream_seed
from pipeline.models.abilities import SupportsInductionHead
from pipeline.models.base import LanguageModel, Role
from pipeline.tokenization.base import token_ids_of

MOST_COUNTED = 2**22
MOST_PAIRED_IDS = 4096
SAMPLED_IDS = 512
RARE_FREQUENCY = 2e-3
UNPAIRED_SCALE = 0.2
"""Shrinks the random embeddings of the ids beyond `MOST_PAIRED_IDS`, which are only noise at first."""


@dataclass(frozen=True)
class Counts:
    inputs_N: Tensor
    targets_N: Tensor
    frequency_V: Tensor

    @classmethod
    def of(cls, batches: Batches, steps: int, vocab_size: int) -> "Counts":
        seen = [batches.batch(step) for step in range(steps)]
        inputs = np.concatenate([token_ids_of(batch.inputs, 2).ravel() for batch in seen])
        targets = np.concatenate([token_ids_of(batch.targets, 2).ravel() for batch in seen])
        inputs_N, targets_N = (torch.from_numpy(ids[targets != IGNORE]) for ids in (inputs, targets))
        frequency_V = torch.bincount(targets_N, minlength=vocab_size) + 1.0
        return cls(inputs_N, targets_N, frequency_V / frequency_V.sum())

    def draw_rates(self) -> Tensor:
        """Each token's probability of being in the sampled softmax: its frequency to the power 0.75, as in word2vec."""
        weights = self.frequency_V**0.75
        return (weights * (SAMPLED_IDS / weights.sum())).clamp(max=1)

    def rarity(self) -> Tensor:
        """Near 1 for a token id that is far rarer than `RARE_FREQUENCY`, and near 0 for a far commoner one."""
        return 1 / (1 + self.frequency_V / RARE_FREQUENCY)

    def bigram_factors(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """The commonest token ids, and factors whose product is their smoothed pointwise mutual information."""
        frequency, ids = self.frequency_V.sort(descending=True, stable=True)
        size = min(MOST_PAIRED_IDS, len(ids))
        frequency = frequency[:size]
        ranks = ids.argsort()
        first = ranks[self.inputs_N]
        second = ranks[self.targets_N]
        cells = (first * size + second)[(first < size) & (second < size)]
        pairs = torch.bincount(cells, minlength=size * size).view(size, size).float()
        information = pairs.div_(frequency[:, None] * (len(first) + len(ids))).div_(frequency).add_(0.3).log_()
        weight = frequency**0.4  # The fit matters most for common tokens.
        mean = weight.square() / weight.square().sum()
        information -= (information @ mean)[:, None]
        information -= mean @ information
        left, strength, right = torch.svd_lowrank(information.mul_(weight[:, None]).mul_(weight), min(width, size), 1)
        left, right = (factor * strength.sqrt() / weight[:, None] for factor in (left, right))
        scale = (frequency @ left.square().mean(1) / frequency.sum()).sqrt().clamp(min=1e-6)
        return ids[:size], left / scale, right * scale


def token_matrices(model: LanguageModel) -> list[str]:
    """The names of the embedding and the head, if the model has one of each, of one shape. Otherwise none."""
    roles = model.roles()
    weights = model.trained_parameters()
    embeddings, heads = ([name for name in roles if roles[name] == role] for role in (Role.EMBEDDING, Role.HEAD))
    if len(embeddings) == len(heads) == 1 and weights[embeddings[0]].shape == weights[heads[0]].shape:
        return embeddings + heads
    return []


def _set_bigram_model(counts: Counts, embedding_VD: Tensor, head_VD: Tensor) -> None:
    """With these weights, a model whose blocks are still the identity is a low-rank bigram model."""
    width = embedding_VD.shape[1]
    size = float(embedding_VD.std())
    ids, left, right = counts.bigram_factors(width - 1)
    embedding_VD *= UNPAIRED_SCALE
    embedding_VD[ids, : left.shape[1]] = 0.9 * size * left
    head_VD[ids, : left.shape[1]] = right
    # The last channel is constant, and carries each token's own frequency.
    constant = 0.3 * math.sqrt(width)
    surprise = counts.frequency_V.log()
    embedding_VD[:, -1] = size * constant
    head_VD[:, -1] = (surprise - surprise.mean()) / constant


def counted_weights(
    model: LanguageModel, initial: Mapping[str, Tensor], counts: Counts, seed: int, *, induction_head: bool
) -> dict[str, Tensor]:
    """A copy of the `initial` weights, with the bigram model in the channels that no induction head takes."""
    torch.manual_seed(stream_seed(seed, "bigram start"))
    weights = {name: weight.clone() for name, weight in initial.items()}
    embedding_VD, head_VD = (weights[name] for name in token_matrices(model))
    taken = model.settings.induction_channels if induction_head else 0
    embedding_VD[:, :taken] = head_VD[:, :taken] = 0
    _set_bigram_model(counts, embedding_VD[:, taken:], head_VD[:, taken:])
    if induction_head and isinstance(model, SupportsInductionHead):
        model.add_induction_head(weights, counts.rarity())
    return weights

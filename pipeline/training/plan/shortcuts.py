"""The shortcuts of a short pretraining run: initial weights from token counts, short rows and a sampled softmax.

Gradient descent spends the first few hundred steps on learning which token follows which. Counts give that in a
second. Only batches that the run will train on are counted, so it sees no text beyond its budget.

At 2 layers of width 128, on children's books with one seed, the counts save 0.06 bits per byte at 400,000 tokens and
0.03 at 1.3M. The sampled softmax costs 0.007, and saves about 30% of the time.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.config.training import SHORT_ROW, PretrainSettings
from pipeline.data.batch import IGNORE
from pipeline.data.batches import Batches
from pipeline.data.seeding import stream_seed
from pipeline.errors import UserError
from pipeline.models.base import LanguageModel, Role
from pipeline.tokenization.base import token_ids_of
from pipeline.training.spec import ResolvedSettings, TrainingSpec

MOST_COUNTED = 2**22
MOST_PAIRED_IDS = 4096
SAMPLED_IDS = 512
SAMPLED_SHARE = 0.9
# Shortcuts are for runs of this many tokens. A shorter one has too few to count, and a longer one gains little.
SHORTCUT_TOKENS = (2**18, 2**24)
MOST_SHORT_TOKENS = 800_000


@dataclass(frozen=True)
class Shortcuts:
    """What a new model's short run does to learn the easy things cheaply."""

    count_init: bool = False
    short_steps: int = 0
    sampled_steps: int = 0


def choose_shortcuts(spec: TrainingSpec, resolved: ResolvedSettings, *, can_count: bool) -> Shortcuts:
    """`can_count` says that the model has an embedding and a head of its own."""
    settings = spec.settings
    new = spec.start is None
    can_sample = spec.backend.samples_softmax and spec.objective.loss_form == "fused"
    sampling_pays = can_sample and resolved.cpu and spec.tokenizer.vocab_size >= 2048
    if not isinstance(settings, PretrainSettings):
        is_sampled = new and spec.train.is_augmented and sampling_pays  # For JSON, the head is a third of the work.
        return Shortcuts(sampled_steps=int(SAMPLED_SHARE * resolved.steps) if is_sampled else 0)
    if settings.count_init is True and not (new and can_count):
        raise UserError(f"{spec.stage}.count_init: needs a new model with an embedding and a head of its own")
    steps = resolved.steps
    length = spec.train.length
    tokens = steps * resolved.global_batch * length
    dynamic_shapes = spec.backend.dynamic_shapes
    short_run = new and SHORTCUT_TOKENS[0] <= tokens <= SHORTCUT_TOKENS[1]
    short = settings.short_rows
    if short == "auto":
        short = (
            min(0.6, MOST_SHORT_TOKENS / tokens) if short_run and dynamic_shapes and length >= 4 * SHORT_ROW else 0.0
        )
    sampled = settings.sampled_softmax
    if sampled == "auto":
        # A time budget always uses it, since it gains more steps than it costs, however long the run is.
        is_timed = new and tokens >= SHORTCUT_TOKENS[0] and bool(settings.minutes or settings.replans)
        sampled = SAMPLED_SHARE if (short_run or is_timed) and sampling_pays else 0.0
    counted = short_run and can_count if settings.count_init == "auto" else settings.count_init
    if resolved.continued:
        counted = resolved.continued.count_init
    return Shortcuts(counted, int(short * steps) if length % SHORT_ROW == 0 else 0, int(sampled * steps))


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


def token_matrices(model: LanguageModel) -> tuple[str, str] | None:
    """The names of the embedding and the head, where the model has one of each, of one shape."""
    roles = model.roles()
    weights = model.trained_parameters()
    embeddings, heads = ([name for name in roles if roles[name] == role] for role in (Role.EMBEDDING, Role.HEAD))
    if len(embeddings) == len(heads) == 1 and weights[embeddings[0]].shape == weights[heads[0]].shape:
        return embeddings[0], heads[0]
    return None


def bigram_weights(counts: Counts, embedding_VD: Tensor, head_VD: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Weights with which a model whose blocks are still the identity is a low-rank bigram model."""
    torch.manual_seed(stream_seed(seed, "bigram start"))
    width = embedding_VD.shape[1]
    size = float(embedding_VD.std())
    ids, left, right = counts.bigram_factors(width - 1)
    embedding_VD = embedding_VD.clone()
    head_VD = head_VD.clone()
    embedding_VD[ids, : left.shape[1]] = 0.9 * size * left
    head_VD[ids, : left.shape[1]] = right
    # The last channel is constant, and carries each token's own frequency.
    constant = 0.3 * math.sqrt(width)
    surprise = counts.frequency_V.log()
    embedding_VD[:, -1] = size * constant
    head_VD[:, -1] = (surprise - surprise.mean()) / constant
    return embedding_VD, head_VD

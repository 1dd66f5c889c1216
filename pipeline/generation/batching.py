"""Continues many prompts at once. Each has its own positions, cache rows and random draws, as it would alone."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from pipeline.devices.runtime import free_memory
from pipeline.generation.constraints import Constraints
from pipeline.generation.decoding import generate, tokens_allowed
from pipeline.generation.sampling import Sampler, Sampling
from pipeline.models.abilities import SupportsBatchedDecoding
from pipeline.models.base import LanguageModel
from pipeline.models.sizes import vocab_size_of
from pipeline.tokenization.base import TokenIds, token_ids_of

# Of one batch: the rows, and the bytes of their keys and values.
CPU_ROWS = 64
CPU_BYTES = 2**29
ACCELERATOR_ROWS = 256
# Of an accelerator's free memory. A cache may reserve twice what it holds.
FREE_SHARE = 0.4
# Dropping the rows that have ended copies the cache, so it waits until they are this share.
ENDED_SHARE = 0.25


@dataclass(frozen=True)
class Request:
    prompt: TokenIds
    stops: Collection[int]
    sampling: Sampling
    take: Callable[[TokenIds], bool]
    """Is given each new token, the stop token too, and returns whether it wants more."""
    constraints: Constraints | None = None
    counts: Counter[str] = field(default_factory=Counter)

    def alone(self, model: LanguageModel) -> Iterator[TokenIds]:
        return generate(model, self.prompt, self.stops, self.sampling, self.constraints, self.counts)


class _Row:
    def __init__(self, model: LanguageModel, request: Request) -> None:
        self.request = request
        self.left = tokens_allowed(model, request.prompt, request.sampling)
        self.sampler = Sampler(request.sampling, token_ids_of(request.prompt).tolist(), request.stops)

    def chooser(self) -> Sampler:
        constraints = self.request.constraints
        self.sampler.shifts_V = constraints.shifts(self.left) if constraints and self.left else None
        return self.sampler

    def take(self, token: TokenIds) -> None:
        request = self.request
        request.counts.update(passes=1)
        goes_on = request.take(token) and token.flat[0] not in request.stops
        self.left = self.left - 1 if goes_on else 0
        if request.constraints and self.left:
            request.constraints.take(token)


def _prompt_bytes(model: LanguageModel) -> int:
    """For each token, while the prompts are read: one block's activations, and the logits where they are held."""
    return 64 * model.settings.width + (8 * vocab_size_of(model) if model.holds_logits else 0)


def batch_limits(model: LanguageModel) -> tuple[int, int]:
    """The most rows, and the most tokens in their cache."""
    cache_bytes = 8 * model.settings.layers * model.settings.width
    free = free_memory(model.device)
    if free is None:
        return CPU_ROWS, CPU_BYTES // cache_bytes
    return ACCELERATOR_ROWS, int(FREE_SHARE * free) // (cache_bytes + _prompt_bytes(model))


def _batches(model: LanguageModel, rows: Sequence[_Row]) -> Iterator[list[_Row]]:
    """Prompts of like length share one."""
    most_rows, most_tokens = batch_limits(model)
    batch: list[_Row] = []
    for row in sorted(rows, key=lambda row: len(row.request.prompt)):
        length = len(row.request.prompt) + max(one.left for one in [*batch, row])
        if batch and (len(batch) == most_rows or (len(batch) + 1) * length > most_tokens):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def padded(prompts: Sequence[TokenIds]) -> tuple[torch.Tensor, torch.Tensor]:
    """With copies of each prompt's first token, since a token may be a row of features."""
    padding = max(map(len, prompts)) - np.array([len(prompt) for prompt in prompts])
    rows = [np.concatenate([one[:1].repeat(count, 0), one]) for one, count in zip(prompts, padding, strict=True)]
    return torch.from_numpy(np.stack(rows).astype(np.int64)), torch.from_numpy(padding)


def _decode(model: LanguageModel, rows: list[_Row]) -> bool:
    """Returns whether the model can."""
    if len(rows) == 1 or model.settings.span_inference.enabled or not isinstance(model, SupportsBatchedDecoding):
        return False
    fed_BT, padding_B = padded([row.request.prompt for row in rows])
    cache = model.padded_cache(padding_B.to(model.device))
    if cache is None:
        return False
    while going := [index for index, row in enumerate(rows) if row.left]:
        if len(going) <= (1 - ENDED_SHARE) * len(rows):
            model.keep_rows(cache, torch.tensor(going, device=model.device))
            rows = [rows[index] for index in going]
            fed_BT = fed_BT[going]
        states_BD = model.states(fed_BT.to(model.device), cache)[:, -1]
        fed_BT = model.next_tokens(states_BD, fed_BT[:, -1], [row.chooser() for row in rows])[:, None]
        for row, token in zip(rows, fed_BT.numpy(), strict=True):
            if row.left:
                row.take(token)
    return True


@torch.inference_mode()
def generate_together(model: LanguageModel, requests: Sequence[Request]) -> None:
    """One by one where the model has no batches, or checks drafts."""
    rows = [_Row(model, request) for request in requests]
    for batch in _batches(model, [row for row in rows if row.left]):
        if _decode(model, batch):
            continue
        for row in batch:
            for token in row.request.alone(model):
                if not row.request.take(token):
                    break


def continuations(model: LanguageModel, prompts: Sequence[TokenIds], sampling: Sampling) -> list[TokenIds]:
    """The new tokens of each prompt, with no stop token."""
    made: list[list[TokenIds]] = [[prompt[:0]] for prompt in prompts]

    def take(index: int, token: TokenIds) -> bool:
        made[index].append(token)
        return True

    generate_together(model, [Request(one, (), sampling, partial(take, index)) for index, one in enumerate(prompts)])
    return [np.concatenate(tokens) for tokens in made]

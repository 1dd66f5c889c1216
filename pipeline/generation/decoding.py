"""Continues a prompt from the model's cache, with span inference's drafts where they are on.

A draft is checked by choosing each token as usual and comparing. So a draft token x is accepted with probability
p(x), a rejection draws from p without x, and a seed gives the same text with and without drafts.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from pipeline.errors import UserError
from pipeline.generation.constraints import Constraints
from pipeline.generation.sampling import Sampler, Sampling
from pipeline.generation.spans import SpanBank
from pipeline.models.base import LanguageModel
from pipeline.tokenization.base import TokenIds, token_ids_of

MOST_REPLAYED = 16


def _plain(token: TokenIds) -> Any:
    return tuple(token.tolist()) if token.ndim else int(token)


def tokens_allowed(model: LanguageModel, prompt: TokenIds, sampling: Sampling) -> int:
    longest = model.settings.max_seq_len
    if len(prompt) > longest:
        raise UserError(f"the prompt has {len(prompt)} tokens, and the model takes at most {longest}")
    return min(sampling.max_tokens, longest + 1 - len(prompt))


@torch.inference_mode()
def generate(
    model: LanguageModel,
    prompt: TokenIds,
    stops: Collection[int],
    sampling: Sampling,
    constraints: Constraints | None = None,
    counts: Counter[str] | None = None,
) -> Iterator[TokenIds]:
    """Yields new tokens, the stop token too. It ends early where the model's context is full."""
    counts = Counter() if counts is None else counts
    end = len(prompt) + tokens_allowed(model, prompt, sampling)
    sampler, spans = Sampler(sampling, token_ids_of(prompt).tolist(), stops), model.settings.span_inference
    given = torch.from_numpy(prompt.astype(np.int64))
    tokens, bank = [_plain(token) for token in prompt], SpanBank[Any](spans)
    cache, unread, chosen = model.prefill(given.to(model.device)[None])
    cached = len(tokens) - unread.shape[1]
    counts.update(chosen)
    while len(tokens) < end:
        # After a rejection the accepted tokens are replayed in the same pass that scores the next draft.
        drafts = spans.enabled and len(tokens) - cached <= MOST_REPLAYED
        draft = bank.draft(tokens)[: end - len(tokens) - 1] if drafts else []
        fed_BT = torch.tensor([tokens[cached:] + draft])
        before = deepcopy(cache) if draft else None
        states_BT = model.states(fed_BT.to(model.device), cache)
        scored = len(tokens) + len(draft)
        counts.update(passes=1, drafted=len(draft))
        for place, guess in enumerate([*draft, None], -len(draft) - 1):
            sampler.shifts_V = constraints.shifts(end - len(tokens)) if constraints else None
            new = model.next_tokens(states_BT[:, place], fed_BT[:, place], [sampler]).numpy()
            tokens.append(_plain(new[0]))
            counts["accepted"] += tokens[-1] == guess
            yield new
            if new.flat[0] in stops:
                return
            if constraints:
                constraints.take(new)
            if tokens[-1] != guess:
                break
        cache, cached = (cache, scored) if len(tokens) > scored else (before, cached)

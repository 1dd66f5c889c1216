"""A request to continue a prompt, and the state of its sequence while it is decoded."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from pipeline.errors import UserError
from pipeline.generation.sampling import Constraint, LogProbs, Sampler, Sampling, Uniforms
from pipeline.tokenization.base import TokenIds

Token = int | tuple[int, ...]
"""A token id. In a model whose tokens are rows of features, it is such a row, with the id first."""


def as_tokens(token_ids: TokenIds) -> list[Token]:
    tokens: list[Token] = token_ids.tolist() if token_ids.ndim == 1 else list(map(tuple, token_ids.tolist()))
    return tokens


@dataclass(frozen=True)
class Request:
    prompt: TokenIds
    """Requests that hold the very same array read it only once."""
    stops: Collection[int]
    """The token ids that end the sequence, such as the eos token's."""
    sampling: Sampling
    on_token: Callable[[TokenIds], bool] | None = None
    """Is called with each new token, including a stop token. It ends the sequence by returning False."""
    constraint: Constraint | None = None
    counts: Counter[str] = field(default_factory=Counter)
    """Decoding adds its statistics here: forward `passes`, and the tokens that were `drafted` and `accepted`."""
    uniforms_T2L: Uniforms | None = None
    """The sampler's random numbers. By default they come from `sampling.seed`."""
    log_probs: LogProbs | None = None


class SequenceState:
    def __init__(self, request: Request, max_seq_len: int) -> None:
        """The sequence ends early if it fills the model's context of `max_seq_len` tokens."""
        prompt = request.prompt
        if len(prompt) > max_seq_len:
            raise UserError(f"the prompt has {len(prompt)} tokens, and the model takes at most {max_seq_len}")
        self.request = request
        self.generated: list[Token] = []
        self.remaining = min(request.sampling.max_tokens, max_seq_len + 1 - len(prompt))
        """How many more tokens it may generate. 0 once it has ended."""
        self.sampler = Sampler(
            request.sampling,
            prompt,
            self.remaining,
            request.stops,
            request.constraint,
            request.uniforms_T2L,
            request.log_probs,
        )

    def append(self, token: Token) -> None:
        """Adds a sampled token, and then the rest of the sequence if a constraint leaves no choice in that."""
        self._add(token)
        if not self.remaining:
            return
        self.sampler.advance(token)
        for token_id in self.sampler.forced_ending():
            self._add(token_id)
            if not self.remaining:
                return

    def _add(self, token: Token) -> None:
        request = self.request
        self.generated.append(token)
        self.remaining -= 1
        wants_more = request.on_token is None or request.on_token(np.array([token]))
        token_id = token if isinstance(token, int) else token[0]
        if token_id in request.stops or not wants_more:
            self.remaining = 0

    @property
    def output(self) -> TokenIds:
        """The generated tokens, including a stop token."""
        return np.array(self.generated, dtype=np.int64).reshape(-1, *self.request.prompt.shape[1:])

"""Continues a prompt token by token, from the model's cache."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.models.base import LanguageModel
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import END_OF_TEXT, TURN_END, TURN_START, Ids
from pipeline.tokenization.chat import Chat, render_prompt


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 128
    temperature: float = 0.0
    """0 is greedy."""
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    text: str
    finished: bool
    """The model ended it, before any limit did."""


@torch.inference_mode()
def generate(model: LanguageModel, prompt: Ids, stops: Collection[int], sampling: Sampling) -> Iterator[Ids]:
    """Yields new tokens, the stop token too. It ends early where the model's context is full."""
    room = model.settings.max_seq_len - len(prompt) + 1
    if room < 1:
        raise UserError(
            f"the prompt has {len(prompt)} tokens, and the model takes at most {model.settings.max_seq_len}"
        )
    generator = torch.Generator().manual_seed(sampling.seed)

    def choose(logits_BV: Tensor) -> Tensor:
        if sampling.temperature == 0:
            return logits_BV.argmax(-1)
        scaled = (logits_BV - logits_BV.amax(-1, keepdim=True)).cpu().double() / sampling.temperature
        return torch.multinomial(scaled.softmax(-1), 1, generator=generator)[:, 0].to(logits_BV.device)

    cache, tokens = model.new_cache(), torch.from_numpy(prompt.astype(np.int64)).to(model.device)[None]
    for _ in range(min(sampling.max_tokens, room)):
        tokens = model.next_token(tokens, cache, choose)[:, None]
        token = tokens[0].cpu().numpy()
        yield token
        if token.flat[0] in stops:
            return


def _complete(saved: SavedModel, prompt: Ids, sampling: Sampling) -> Completion:
    stops = {saved.tokenizer.special_ids[marker] for marker in (END_OF_TEXT, TURN_START, TURN_END)}
    tokens = list(generate(saved.model, prompt, stops, sampling))
    finished = bool(tokens) and tokens[-1].flat[0] in stops
    return Completion(saved.tokenizer.decode(np.concatenate([prompt[:0], *tokens[: len(tokens) - finished]])), finished)


def continue_text(saved: SavedModel, text: str, sampling: Sampling) -> Completion:
    """`text` is taken as the start of a document."""
    return _complete(
        saved, np.concatenate([saved.tokenizer.marker(END_OF_TEXT), saved.tokenizer.encode(text)]), sampling
    )


def answer(saved: SavedModel, chat: Chat, sampling: Sampling) -> Completion:
    """The assistant's next turn."""
    reasons = bool(saved.training.chat and saved.training.chat.include_reasoning)
    return _complete(saved, render_prompt(saved.tokenizer, chat, include_reasoning=reasons), sampling)

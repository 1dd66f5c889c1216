"""Lists the operations of a `transformers` model for the native kernels."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import UnavailableError
from pipeline.models.native.network import Head, Network
from pipeline.models.native.operations import Sequential
from pipeline.models.native.stored import Stored, Table
from pipeline.models.native.walking import Walker

ARCHITECTURES = ("llama", "qwen2", "qwen3")
TRIAL_LENGTH = 12
"""Short, since the model may be large. What acts only later in a sequence is in its config, and is refused here."""


def check_config(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        known = f"{', '.join(ARCHITECTURES[:-1])} and {ARCHITECTURES[-1]}"
        raise UnavailableError(f"the native step knows the architectures {known}, and this is {config.model_type}")
    lacking = {
        "sliding-window attention": set(getattr(config, "layer_types", None) or ()) - {"full_attention"},
        "attention dropout": config.attention_dropout,
        f"activation {config.hidden_act}": config.hidden_act != "silu",
        "LongRoPE, whose angles depend on the sequence's length": config.rope_parameters["rope_type"] == "longrope",
    }
    for part, is_used in lacking.items():
        if is_used:
            raise UnavailableError(f"the native step has no {part}")


class HubWalker(Walker):
    def __init__(self) -> None:
        super().__init__(interleaved=False)

    def table(self, layer: Any) -> Table:
        return Table(Stored.of(layer.weight), padding_id=getattr(layer, "padding_idx", None))

    def decoder(
        self, decoder: Any, layers: Iterable[Any], head: Any, cos_sin: Callable[[int], Tensor], trial_length: int
    ) -> Network:
        body = Sequential([*map(self.block, layers), self.norm(decoder.norm)])
        return Network(self.table(decoder.embed_tokens), body, [Head(self.table(head))], cos_sin, trial_length)

    def network(self, causal: Any, max_seq_len: int) -> Network:
        check_config(causal.config)
        decoder = causal.model
        rotary = decoder.rotary_emb

        @cache
        def table_of(length: int) -> Tensor:
            """The model's own module computes the angles, with whatever scaling it has."""
            cos_1TE, sin_1TE = rotary(torch.empty(0), torch.arange(length)[None])
            return torch.stack([cos_1TE[0], sin_1TE[0]], dim=-1).chunk(2, dim=1)[0].contiguous()

        def cos_sin(length: int) -> Tensor:
            return table_of(min(2 ** length.bit_length(), max_seq_len, rotary.original_max_seq_len))

        return self.decoder(decoder, decoder.layers, causal.lm_head, cos_sin, TRIAL_LENGTH)

"""Wraps any causal language model of `transformers` as a `LanguageModel`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache as cached
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.model import ModelSettings
from pipeline.machine import host_memory
from pipeline.models.attention import check_length
from pipeline.models.base import PLAIN, ForwardOptions, LanguageModel, Losses, Role, in_dtype
from pipeline.models.hub.attention import packed_arguments, take_over_attention
from pipeline.models.hub.fast_kernels import missing_kernels_hint
from pipeline.models.hub.markers import prepare_markers, prepare_words
from pipeline.models.hub.native import HubWalker
from pipeline.models.hub.parts import blocks_of, logit_cap, text_model, tower_weights
from pipeline.models.hub.pretrained import from_pretrained, write_pretrained
from pipeline.models.hub.settings import HubSettings
from pipeline.models.native.network import Network
from pipeline.tokenization.base import Tokenizer
from pipeline.tokenization.foreign import ForeignTokenizer

log = logging.getLogger(__name__)

PREFIX = "inner."
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@cached
def _recomputing(kind: Any) -> Any:
    """A subclass of a block with gradient checkpointing.

    `transformers` checkpoints blocks only in training mode, which would also turn their dropout on.
    """

    class Recomputing(kind):  # type: ignore[misc]
        recompute: Callable[..., Any] | None = None

        def __call__(self, *arguments: Any, **options: Any) -> Any:
            run = partial(super().__call__, **options)
            return self.recompute(run, *arguments) if self.recompute else run(*arguments)

    return Recomputing


def has_plain_head(settings: ModelSettings) -> bool:
    """Whether the logits are one matrix product, which the fused loss can compute. That holds for our own families."""
    return not isinstance(settings, HubSettings) or settings.plain_head or settings.capped_head


@dataclass
class HubCache:
    padding_B: Tensor | None = None
    length: int = 0
    hf_cache: dict[str, Any] = field(default_factory=dict)
    """The cache of `transformers`, under the argument name that the model uses for it."""


class HubModel(LanguageModel):
    skips_weights = True

    def __init__(self, settings: ModelSettings, inner: Any, *, plain_head: bool) -> None:
        """With a `plain_head` the logits are one matrix product, maybe capped, which the fused loss can take over."""
        super().__init__()
        self.settings = settings
        self.inner = inner
        self._plain_head = plain_head
        # Not registered a second time, which would list each weight twice.
        vars(self)["blocks"] = blocks_of(self.causal)
        # Vision and audio towers are never trained. They stay on the CPU, unsharded, to be saved again.
        self._towers = {name: weight.requires_grad_(False).data for name, weight in tower_weights(self.causal).items()}
        self._cap = logit_cap(self.causal) if plain_head else 0.0
        self._kernel_hint = missing_kernels_hint(self.causal)
        self.runs_documents_apart = take_over_attention(text_model(self.causal), packs=settings.packs)
        self.holds_logits = not plain_head

    @property
    def causal(self) -> Any:
        """The `transformers` model, without any PEFT wrapper."""
        return self.inner

    def _for_documents(self, documents_BT: Tensor | None, options: ForwardOptions) -> dict[str, Any]:
        if documents_BT is None or not self.settings.packs:
            return {}
        packing = options.packing_of(documents_BT)
        # `transformers` finds packed sequences by position ids that restart at 0, and masks between them.
        return packed_arguments(packing) if self.runs_documents_apart else {"position_ids": packing.positions_BT}

    def _for_cache(self, cache: HubCache, length: int) -> dict[str, Any]:
        if cache.padding_B is None:
            check_length(cache.length + length, self.settings.max_seq_len)
            return cache.hf_cache
        positions_BS = torch.arange(cache.length + length, device=self.device) - cache.padding_B[:, None]
        new_BT = positions_BS[:, -length:].clamp(0, self.settings.max_seq_len - 1)
        return cache.hf_cache | {"attention_mask": (positions_BS >= 0).long(), "position_ids": new_BT}

    def _run(
        self,
        module: Any,
        tokens_BT: Tensor,
        documents_BT: Tensor | None,
        cache: HubCache | None,
        options: ForwardOptions = PLAIN,
    ) -> Any:
        length = tokens_BT.shape[1]
        if cache is None:
            check_length(length, self.settings.max_seq_len)
            return module(input_ids=tokens_BT, use_cache=False, **self._for_documents(documents_BT, options))
        output = module(input_ids=tokens_BT, use_cache=True, **self._for_cache(cache, length))
        cache.hf_cache = {name: value for name, value in output.items() if name in CACHE_NAMES}
        cache.length += length
        return output

    def _set_recompute(self, recompute: Callable[..., Any] | None) -> None:
        for block in self.blocks:
            if recompute and not hasattr(block, "recompute"):
                block.__class__ = _recomputing(type(block))  # type: ignore[arg-type]
            if hasattr(block, "recompute"):
                block.recompute = recompute  # type: ignore[assignment]

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        if self._kernel_hint and tokens_BT.is_cuda:
            log.warning(f"Warning: this model is slow here: {self._kernel_hint}")
            self._kernel_hint = None
        self._set_recompute(options.recompute)
        if not self._plain_head:
            logits_BTV = self._run(self.causal, tokens_BT, documents_BT, None, options).logits
            return options.logit_loss(logits_BTV, targets_BT)
        hidden_BTD = self._run(text_model(self.causal), tokens_BT, documents_BT, None, options)[0]
        return options.head_loss(hidden_BTD, self.causal.get_output_embeddings().weight, targets_BT, self._cap)

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return self._run(self.causal, tokens_BT, documents_BT, cache).logits.float()

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        return self._run(text_model(self.causal) if self._plain_head else self.causal, tokens_BT, None, cache)[0]

    def state_logits(self, states_BD: Tensor) -> Tensor:
        if not self._plain_head:
            return states_BD
        logits_BV = self.causal.get_output_embeddings()(states_BD)
        return self._cap * torch.tanh(logits_BV.float() / self._cap) if self._cap else logits_BV

    def native_network(self) -> Network:
        return HubWalker().network(self.causal, self.settings.max_seq_len)

    def new_cache(self) -> HubCache:
        return HubCache()

    def padded_cache(self, padding_B: Tensor) -> HubCache | None:
        """Left padding needs a model that takes position ids, and has no recurrent state for padding to enter."""
        ignores_padding = isinstance(self.settings, HubSettings) and self.settings.ignores_padding
        return (
            HubCache(padding_B)
            if ignores_padding or (self.settings.packs and self.causal.is_backend_compatible())
            else None
        )

    def keep_rows(self, cache: HubCache, rows: Tensor) -> None:
        cache.padding_B = None if cache.padding_B is None else cache.padding_B[rows]
        for hf_cache in cache.hf_cache.values():
            hf_cache.reorder_cache(rows)

    def prepare_for_chats(self, tokenizer: Tokenizer) -> None:
        settings = self.settings
        if isinstance(settings, HubSettings) and settings.awaits_chats:
            assert isinstance(tokenizer, ForeignTokenizer)
            markers = prepare_markers(self.inner, tokenizer)
            self.settings = settings.model_copy(update={"new_markers": markers, "awaits_chats": False})

    def prepare_words(self, tokenizer: Tokenizer, token_ids: Sequence[int]) -> None:
        if token_ids and isinstance(tokenizer, ForeignTokenizer):
            prepare_words(self.inner, tokenizer, token_ids)

    def roles(self) -> dict[str, Role]:
        special = {id(layer.weight): Role.EMBEDDING for layer in self.modules() if isinstance(layer, nn.Embedding)}
        special[id(self.causal.get_output_embeddings().weight)] = Role.HEAD
        return {
            name: special.get(id(weight), Role.HIDDEN if weight.ndim == 2 else Role.GAIN)
            for name, weight in self.trained_parameters().items()
        }

    def write(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        state = self._towers | {name.removeprefix(PREFIX): weight for name, weight in weights.items()}
        return write_pretrained(self.inner, folder, in_dtype(state, dtype), dtype)


def load(settings: HubSettings, folder: Path) -> HubModel:
    """If float32 would take over half of the memory, 16-bit matrices stay so, and are upcast for each product."""
    is_large = 4 * settings.weights > host_memory() / 2
    return HubModel(settings, from_pretrained(folder, keep_dtype=is_large), plain_head=has_plain_head(settings))

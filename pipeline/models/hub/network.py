"""Any causal model of `transformers` behind the model seam."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from pipeline.config.model import ModelSettings
from pipeline.config.own_code import trusts_remote_code
from pipeline.models.attention import check_length
from pipeline.models.base import PLAIN, ForwardOptions, LanguageModel, Losses, Role, in_dtype
from pipeline.models.hub.attention import packed_arguments, take_over_attention
from pipeline.models.hub.markers import prepare_markers
from pipeline.models.hub.precision import widen_all_but_matrices
from pipeline.models.hub.settings import HubSettings
from pipeline.store.atomic import read_json
from pipeline.tokenization.base import Tokenizer
from pipeline.tokenization.foreign import ForeignTokenizer

PREFIX = "inner."
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def loading_options() -> dict[str, Any]:
    """No folder can switch remote code on for itself: only the user's key or flag does."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return {"trust_remote_code": trusts_remote_code()}


def from_pretrained(name: str | Path, revision: str | None = None, *, narrow: bool = False) -> Any:
    """In float32. A `narrow` model keeps its matrices frozen and as they are stored, and its config says how."""
    dtype = "auto" if narrow else torch.float32
    options = loading_options() | {"revision": revision, "dtype": dtype, "output_loading_info": True}
    model, found = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    if found["missing_keys"]:
        raise ValueError(f"its weights lack {', '.join(sorted(found['missing_keys'])[:3])}")
    if narrow:
        widen_all_but_matrices(model)
    return model


def write_pretrained(model: Any, folder: Path, state: dict[str, Tensor] | None = None) -> dict[str, Any]:
    model.save_pretrained(folder, state_dict=state, max_shard_size="1000GB")
    return {key: value for key, value in read_json(folder / "config.json").items() if key != "snakelm"}


@dataclass
class Cache:
    padding_B: Tensor | None = None
    length: int = 0
    kept: dict[str, Any] = field(default_factory=dict)
    """That of `transformers`, under the name that the model gives it."""


class HubModel(LanguageModel):
    skips_weights = True

    def __init__(self, settings: ModelSettings, inner: Any, *, plain_head: bool) -> None:
        """With a `plain_head` the logits are one matrix product, which the fused loss can take over."""
        super().__init__()
        self.settings, self.inner, self._plain_head = settings, inner, plain_head
        lists = [module for module in inner.modules() if isinstance(module, nn.ModuleList)]
        # Not registered a second time, which would list each weight twice.
        vars(self)["blocks"] = max(lists, key=lambda modules: sum(weight.numel() for weight in modules.parameters()))
        self.runs_documents_apart = settings.packs and take_over_attention(self.causal)
        self.holds_logits = not plain_head

    @property
    def causal(self) -> Any:
        return self.inner

    def _for_documents(self, documents_BT: Tensor | None, options: ForwardOptions) -> dict[str, Any]:
        if documents_BT is None or not self.settings.packs:
            return {}
        packing = options.packing_of(documents_BT)
        # From positions that start again, `transformers` finds where packed sequences begin, and masks between them.
        return packed_arguments(packing) if self.runs_documents_apart else {"position_ids": packing.positions_BT}

    def _for_cache(self, cache: Cache, length: int) -> dict[str, Any]:
        if cache.padding_B is None:
            check_length(cache.length + length, self.settings.max_seq_len)
            return cache.kept
        positions_BS = torch.arange(cache.length + length, device=self.device) - cache.padding_B[:, None]
        new_BT = positions_BS[:, -length:].clamp(0, self.settings.max_seq_len - 1)
        return cache.kept | {"attention_mask": (positions_BS >= 0).long(), "position_ids": new_BT}

    def _run(
        self,
        module: Any,
        tokens_BT: Tensor,
        documents_BT: Tensor | None,
        cache: Cache | None,
        options: ForwardOptions = PLAIN,
    ) -> Any:
        length = tokens_BT.shape[1]
        if cache is None:
            check_length(length, self.settings.max_seq_len)
            return module(input_ids=tokens_BT, use_cache=False, **self._for_documents(documents_BT, options))
        output = module(input_ids=tokens_BT, use_cache=True, **self._for_cache(cache, length))
        cache.kept = {name: value for name, value in output.items() if name in CACHE_NAMES}
        cache.length += length
        return output

    def _recompute_blocks(self) -> None:
        """`transformers` does that itself, for the blocks that are in training mode."""
        if not self.causal.is_gradient_checkpointing:
            self.causal.gradient_checkpointing_enable({"use_reentrant": False})
        for block in self.blocks:
            block.training = True

    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        if options.recompute:
            self._recompute_blocks()
        if not self._plain_head:
            logits_BTV = self._run(self.causal, tokens_BT, documents_BT, None, options).logits
            return options.logit_loss(logits_BTV, targets_BT)
        hidden_BTD = self._run(self.causal.base_model, tokens_BT, documents_BT, None, options)[0]
        return options.head_loss(hidden_BTD, self.causal.get_output_embeddings().weight, targets_BT)

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return self._run(self.causal, tokens_BT, documents_BT, cache).logits.float()

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        return self._run(self.causal.base_model if self._plain_head else self.causal, tokens_BT, None, cache)[0]

    def state_logits(self, states_BD: Tensor) -> Tensor:
        return self.causal.get_output_embeddings()(states_BD) if self._plain_head else states_BD

    def new_cache(self) -> Cache:
        return Cache()

    def padded_cache(self, padding_B: Tensor) -> Cache | None:
        """A model that packs takes its positions from outside, and has no state that would run on from the padding."""
        return Cache(padding_B) if self.settings.packs and self.causal.is_backend_compatible() else None

    def keep_rows(self, cache: Cache, rows: Tensor) -> None:
        cache.padding_B = None if cache.padding_B is None else cache.padding_B[rows]
        for theirs in cache.kept.values():
            theirs.reorder_cache(rows)

    def prepare_for_chats(self, tokenizer: Tokenizer) -> None:
        settings = self.settings
        if isinstance(settings, HubSettings) and settings.awaits_chats:
            assert isinstance(tokenizer, ForeignTokenizer)
            markers = prepare_markers(self.inner, tokenizer)
            self.settings = settings.model_copy(update={"new_markers": markers, "awaits_chats": False})

    def roles(self) -> dict[str, Role]:
        special = {id(layer.weight): Role.EMBEDDING for layer in self.modules() if isinstance(layer, nn.Embedding)}
        special[id(self.causal.get_output_embeddings().weight)] = Role.HEAD
        return {
            name: special.get(id(weight), Role.HIDDEN if weight.ndim == 2 else Role.GAIN)
            for name, weight in self.named_parameters()
        }

    def write(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        state = {name.removeprefix(PREFIX): weight for name, weight in in_dtype(weights, dtype).items()}
        return write_pretrained(self.inner, folder, state)


def load(settings: HubSettings, folder: Path) -> HubModel:
    return HubModel(settings, from_pretrained(folder), plain_head=settings.plain_head)

"""Any causal model of `transformers` behind the model seam."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from pipeline.config.model import ModelSettings
from pipeline.config.own_code import trusts_remote_code
from pipeline.models.attention import check_length
from pipeline.models.base import PLAIN, Chooser, ForwardOptions, LanguageModel, Losses, Role, in_dtype
from pipeline.models.hub.settings import HubSettings
from pipeline.models.loss import logit_loss
from pipeline.store.atomic import read_json

PREFIX = "inner."
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def loading_options() -> dict[str, Any]:
    """No folder can switch remote code on for itself: only the user's key or flag does."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return {"trust_remote_code": trusts_remote_code()}


def from_pretrained(name: str | Path, revision: str | None = None) -> Any:
    options = loading_options() | {"revision": revision, "dtype": torch.float32, "output_loading_info": True}
    model, found = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    if found["missing_keys"]:
        raise ValueError(f"its weights lack {', '.join(sorted(found['missing_keys'])[:3])}")
    return model


def write_pretrained(model: Any, folder: Path, state: dict[str, Tensor] | None = None) -> dict[str, Any]:
    model.save_pretrained(folder, state_dict=state, max_shard_size="1000GB")
    return dict(read_json(folder / "config.json"))


def restarting_positions(documents_BT: Tensor) -> Tensor:
    """From these `transformers` finds where packed sequences begin, and masks between them."""
    places = torch.arange(documents_BT.shape[1], device=documents_BT.device).expand_as(documents_BT)
    return places - (places * (documents_BT != documents_BT.roll(1, 1))).cummax(1).values


class HubModel(LanguageModel):
    skips_weights = True

    def __init__(self, settings: ModelSettings, inner: Any, *, plain_head: bool) -> None:
        """With a `plain_head` the logits are one matrix product, which the fused loss can take over."""
        super().__init__()
        self.settings, self.inner, self._plain_head = settings, inner, plain_head
        lists = [module for module in inner.modules() if isinstance(module, nn.ModuleList)]
        # Not registered a second time, which would list each weight twice.
        vars(self)["blocks"] = max(lists, key=lambda modules: sum(weight.numel() for weight in modules.parameters()))

    @property
    def causal(self) -> Any:
        return self.inner

    def _run(self, module: Any, tokens_BT: Tensor, documents_BT: Tensor | None, cache: dict[str, Any] | None) -> Any:
        check_length(tokens_BT.shape[1] + (cache["length"] if cache else 0), self.settings.max_seq_len)
        if cache is None:
            packed = documents_BT is not None and self.settings.packs
            options = (
                {"position_ids": restarting_positions(documents_BT)} if packed and documents_BT is not None else {}
            )
            return module(input_ids=tokens_BT, use_cache=False, **options)
        output = module(input_ids=tokens_BT, use_cache=True, **cache["kept"])
        cache["kept"] = {name: value for name, value in output.items() if name in CACHE_NAMES}
        cache["length"] += tokens_BT.shape[1]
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
            return logit_loss(self.logits(tokens_BT, documents_BT), targets_BT)
        hidden_BTD = self._run(self.causal.base_model, tokens_BT, documents_BT, None)[0]
        return options.head_loss(hidden_BTD, self.causal.get_output_embeddings().weight, targets_BT)

    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        return self._run(self.causal, tokens_BT, documents_BT, cache).logits.float()

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        return self._run(self.causal.base_model if self._plain_head else self.causal, tokens_BT, None, cache)[0]

    def next_token(self, state: Tensor, last: Tensor, choose: Chooser) -> Tensor:
        logits = self.causal.get_output_embeddings()(state) if self._plain_head else state
        return last.new_tensor(choose(logits.float()))

    def new_cache(self) -> dict[str, Any]:
        return {"length": 0, "kept": {}}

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

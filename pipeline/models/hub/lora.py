"""LoRA through peft, for any model folder that `transformers` loads."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import peft
import torch
from torch import Tensor

from pipeline.config.model import ModelSettings
from pipeline.config.training import LoraSettings
from pipeline.errors import UserError
from pipeline.models.base import Role
from pipeline.models.folders import SavedModel
from pipeline.models.hub.network import PREFIX, HubModel, from_pretrained, write_pretrained
from pipeline.store.atomic import read_json, remove, write_json


class Adapted(HubModel):
    def __init__(self, settings: ModelSettings, inner: Any, base_name: str | None) -> None:
        """`base_name` is what the adapter names as its base."""
        super().__init__(settings, inner, plain_head=getattr(settings, "plain_head", True))
        self.base_name = base_name

    @property
    def causal(self) -> Any:
        return self.inner.get_base_model()

    def without_dropout(self) -> Self:
        """The adapters keep theirs: they start at zero, so it cannot move the first margins."""
        self.eval()
        for name, module in self.named_modules():
            if name.endswith("lora_dropout"):
                module.train()
        return self

    def roles(self) -> dict[str, Role]:
        return {name: Role.HIDDEN if "lora_" in name else Role.EMBEDDING for name in self.trained_parameters()}

    def parameter_counts(self) -> dict[str, int]:
        trained = sum(weight.numel() for weight in self.trained_parameters().values())
        return {"parameters": super().parameter_counts()["parameters"] - trained, "trained_parameters": trained}

    def _with(self, weights: Mapping[str, Tensor]) -> Any:
        """A copy on the host. Copying first and moving then would double the device's memory."""
        host = {
            id(weight): torch.nn.Parameter(weight.detach().to("cpu", copy=True), weight.requires_grad)
            for weight in self.parameters()
        }
        model = copy.deepcopy(self.inner, host).cpu()
        model.load_state_dict({name.removeprefix(PREFIX): weight for name, weight in weights.items()}, strict=False)
        return model

    def write(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        return write_pretrained(self._with(weights).merge_and_unload().to(dtype), folder)

    def write_extras(self, stage_folder: Path, weights: Mapping[str, Tensor]) -> None:
        folder = stage_folder / "adapter"
        self._with(weights).save_pretrained(folder, save_embedding_layers=False)
        remove(folder / "README.md")  # A blank form, with the path of the store in it.
        config = read_json(folder / "adapter_config.json")
        config |= {"base_model_name_or_path": self.base_name, "target_modules": sorted(config["target_modules"])}
        write_json(folder / "adapter_config.json", config)


def with_lora(start: SavedModel, folder: Path, lora: LoraSettings, seed: int, base_name: str | None) -> SavedModel:
    """`start` is the model in `folder`."""
    base = start.model.inner if isinstance(start.model, HubModel) else from_pretrained(folder)
    rows = None
    if start.training.chat is None:  # It has never seen the markers, and could not learn to end a turn without them.
        markers = sorted(start.tokenizer.special_ids.values())
        embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
        layers = (embedding,) if head.weight is embedding.weight else (embedding, head)
        rows = {name: markers for name, layer in base.named_modules() if layer in layers}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=2 * lora.rank if lora.alpha == "auto" else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(lora.targets) or "all-linear",
        trainable_token_indices=rows,
    )
    torch.manual_seed(seed)
    try:
        inner = peft.get_peft_model(base, config)
    except ValueError as error:
        raise UserError(f"lora.targets: {error}") from None
    return replace(start, model=Adapted(start.model.settings, inner, base_name))

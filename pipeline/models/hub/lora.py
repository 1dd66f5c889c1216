"""LoRA through peft, for any model folder that `transformers` loads."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from pipeline.config.model import ModelSettings
from pipeline.config.training import LoraSettings
from pipeline.errors import UserError
from pipeline.models.base import Role
from pipeline.models.folders import SavedModel, load_model
from pipeline.models.hub.network import PREFIX, HubModel, from_pretrained, write_pretrained
from pipeline.models.hub.precision import rounded
from pipeline.models.hub.settings import HubSettings
from pipeline.store.atomic import read_json, remove, write_json
from pipeline.store.bases import base_of, note_base


def _adapted_ends(model: Any) -> list[bool]:
    """Whether the embedding and the head have adapters."""
    return [isinstance(layer, LoraLayer) for layer in (model.get_input_embeddings(), model.get_output_embeddings())]


def _is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def _merged(adapted: Any) -> Any:
    """An adapter on a matrix that the embedding and the head share changes only one of them."""
    model = adapted.get_base_model()
    if any(_adapted_ends(model)) and _is_tied(model):
        head = model.get_output_embeddings()
        head = head.get_base_layer() if isinstance(head, LoraLayer) else head
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


def stock_model(folder: Path, *, narrow: bool = False) -> Any:
    """The `transformers` model of a folder of ours, which may hold only an adapter."""
    if (base := base_of(folder)) is None:
        return from_pretrained(folder, narrow=narrow)
    with torch.random.fork_rng(devices=[]):
        return _merged(peft.PeftModel.from_pretrained(stock_model(base), folder)).requires_grad_()


class Adapted(HubModel):
    def __init__(self, settings: ModelSettings, inner: Any, base: Path, base_name: str | None) -> None:
        """`base` is the folder of the frozen weights, and `base_name` what the adapter calls it."""
        _, adapts_head = _adapted_ends(inner.get_base_model())
        super().__init__(settings, inner, plain_head=getattr(settings, "plain_head", True) and not adapts_head)
        self._base = base
        self._base_name = base_name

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
        """A float32 copy on the host. Copying first and moving then would double the device's memory."""
        host = {
            id(weight): torch.nn.Parameter(weight.detach().to("cpu", torch.float32, copy=True), weight.requires_grad)
            for weight in self.parameters()
        }
        model = copy.deepcopy(self.inner, host).cpu()
        model.load_state_dict({name.removeprefix(PREFIX): weight for name, weight in weights.items()}, strict=False)
        return model

    def write(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        model = _merged(self._with(weights))
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():
            weight.data = rounded(weight.data, dtype, generator)
        return write_pretrained(model, folder)

    def _write_adapter(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        state = {name.removeprefix(PREFIX): weight for name, weight in weights.items()}
        self.inner.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        remove(folder / "README.md")  # A blank form, with the path of the store in it.
        config = read_json(folder / "adapter_config.json")
        config |= {"base_model_name_or_path": self._base_name, "target_modules": sorted(config["target_modules"])}
        write_json(folder / "adapter_config.json", config)

    @cached_property
    def _base_note(self) -> dict[str, Any]:
        return note_base(self._base, self._base_name)

    def write_trained(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        self._write_adapter(folder, weights)
        config = read_json(self._base / "config.json")
        return config | {"snakelm": {"base": self._base_note}}

    def write_extras(self, stage_folder: Path, weights: Mapping[str, Tensor]) -> None:
        self._write_adapter(stage_folder / "adapter", weights)


def _marker_rows(start: SavedModel, base: Any, lora: LoraSettings) -> dict[str, list[int]] | None:
    """A model that has never seen the markers could not learn to end a turn without their rows."""
    settings = start.model.settings
    markers = set(settings.new_markers if isinstance(settings, HubSettings) else ())
    if start.training.chat is None and not markers:
        markers = set(start.tokenizer.special_ids.values())
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    names = [name for name, layer in base.named_modules() if layer in (embedding, head)]
    adapted = [name for name in names if any(f".{name}".endswith(f".{target}") for target in lora.targets)]
    if not _is_tied(base):
        return {name: sorted(markers) for name in names if markers and name not in adapted} or None
    if adapted and not isinstance(settings, HubSettings):
        raise UserError(f"lora.targets: {adapted[0]} needs a model without model.tie_embeddings. Remove that target.")
    return {names[0]: sorted(markers)} if markers and not adapted else None


def load_with_lora(
    folder: Path,
    changes: Mapping[str, Any],
    lora: LoraSettings,
    seed: int,
    base_name: str | None,
    *,
    chats: bool = False,
) -> SavedModel:
    def frozen(settings: ModelSettings) -> HubModel:
        return HubModel(settings, stock_model(folder, narrow=True), plain_head=True)

    start = load_model(folder, changes, to_train=True, build=frozen)
    assert isinstance(start.model, HubModel)
    if chats:
        start.model.prepare_for_chats(start.tokenizer)
    base = start.model.inner
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=2 * lora.rank if lora.alpha == "auto" else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(lora.targets) or "all-linear",
        trainable_token_indices=_marker_rows(start, base, lora),
    )
    torch.manual_seed(seed)
    try:
        inner = peft.get_peft_model(base, config)
    except ValueError as error:
        raise UserError(f"lora.targets: {error}") from None
    return replace(start, model=Adapted(start.model.settings, inner, folder, base_name))


def load_snapshot(folder: Path, settings: ModelSettings) -> HubModel:
    return HubModel(settings, stock_model(folder), plain_head=getattr(settings, "plain_head", True))

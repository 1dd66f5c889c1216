"""LoRA through peft, for any model folder that `transformers` loads."""

import copy
import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.config.foreign import ADAPTER_CONFIG, is_adapter
from pipeline.config.model import ModelSettings
from pipeline.config.training import LoraSettings
from pipeline.devices.runtime import DTYPES
from pipeline.errors import UnavailableError, UserError
from pipeline.models.base import Role, in_dtype
from pipeline.models.folders import SavedModel, TrainingInfo, load_model
from pipeline.models.hub.merging import ADAPTER, is_tied, merged, with_adapter
from pipeline.models.hub.native import HubWalker
from pipeline.models.hub.network import PREFIX, HubModel, has_plain_head
from pipeline.models.hub.parts import has_towers, text_modules
from pipeline.models.hub.pretrained import from_pretrained, write_pretrained, write_sampling_defaults
from pipeline.models.hub.quantized import BLOCK, QuantizedLinear, quantize_layers
from pipeline.models.hub.settings import HubSettings
from pipeline.models.native.linear import Adapter, Projection
from pipeline.models.native.network import Network
from pipeline.models.native.stored import Stored, Table
from pipeline.store.atomic import read_json, remove, write_json
from pipeline.store.bases import ADAPTER_NOTE, base_of, note_base


def load_hf_model(folder: Path, *, keep_dtype: bool = False) -> Any:
    """Loads a snakelm model folder with `transformers`. A LoRA snapshot is merged into its base."""
    if is_adapter(folder) or (base := base_of(folder)) is None:
        return from_pretrained(folder, keep_dtype=keep_dtype)
    return with_adapter(load_hf_model(base), folder, torch.float32)


class _Fp32TrainableTokens(TrainableTokensLayer):  # type: ignore[misc]
    """Keeps the trained embedding rows in float32. peft would round them to the dtype of the frozen ones."""

    def get_merged_weights(self, active_adapters: list[str]) -> Tensor:
        [adapter] = active_adapters
        weight_VD: Tensor = self.base_layer.weight.to(torch.float32, copy=True)
        weight_VD[self.token_indices[adapter]] = self.trainable_tokens_delta[adapter]
        return weight_VD


class _LoraWalker(HubWalker):
    def projection(self, layer: Any) -> Projection:
        if isinstance(layer, QuantizedLinear):
            return Projection(layer.stored(), layer.bias)
        if not isinstance(layer, LoraLayer):
            return super().projection(layer)
        a, b = (Stored.of(matrices[ADAPTER].weight) for matrices in (layer.lora_A, layer.lora_B))
        adapter = Adapter(a, b, layer.scaling[ADAPTER], self.dropout(layer.lora_dropout[ADAPTER]))
        return replace(self.projection(layer.base_layer), adapter=adapter)

    def table(self, layer: Any) -> Table:
        if isinstance(layer, LoraLayer):
            raise UnavailableError("the native step has no adapters on the embedding or the head")
        if not isinstance(layer, TrainableTokensWrapper):
            return super().table(layer)
        tokens = layer.token_adapter
        rows = Stored.of(tokens.trainable_tokens_delta[ADAPTER])
        return replace(
            super().table(tokens.base_layer), trained_rows=rows, trained_ids=tuple(tokens.token_indices[ADAPTER])
        )


class LoraModel(HubModel):
    """A frozen `transformers` model with trainable LoRA adapters."""

    def __init__(self, settings: ModelSettings, inner: Any, base: Path, base_name: str | None) -> None:
        """`base` is the folder of the frozen weights, and `base_name` its name in the saved adapter's config."""
        for layer in inner.modules():
            if type(layer) is TrainableTokensLayer:
                layer.__class__ = _Fp32TrainableTokens
        adapts_head = isinstance(inner.get_output_embeddings(), LoraLayer)
        super().__init__(settings, inner, plain_head=has_plain_head(settings) and not adapts_head)
        self._base = base
        self._base_name = base_name

    @property
    def causal(self) -> Any:
        return self.inner.get_base_model()

    def without_dropout(self) -> Self:
        """LoRA's own dropout stays on. The adapters start at zero, so it cannot make the policy differ at the start."""
        self.eval()
        for name, module in self.named_modules():
            if name.endswith("lora_dropout"):
                module.train()
        return self

    def native_network(self) -> Network:
        return _LoraWalker().network(self.causal, self.settings.max_seq_len)

    def roles(self) -> dict[str, Role]:
        return {name: Role.HIDDEN if "lora_" in name else Role.EMBEDDING for name in self.trained_parameters()}

    def parameter_counts(self) -> dict[str, int]:
        trained = sum(weight.numel() for weight in self.trained_parameters().values())
        packed = (layer for layer in self.modules() if isinstance(layer, QuantizedLinear))
        uncounted = sum(layer.in_features * layer.out_features - layer.weight.numel() for layer in packed)
        frozen = super().parameter_counts()["parameters"] + uncounted - trained
        return {"parameters": frozen, "trained_parameters": trained}

    def _cpu_copy_with(self, weights: Mapping[str, Tensor]) -> Any:
        """A copy on the CPU with these trained weights. Copying before moving would double the device's memory."""
        host = {
            id(weight): torch.nn.Parameter(weight.detach().to("cpu", copy=weight.requires_grad), weight.requires_grad)
            for weight in self.parameters()
        }
        model = copy.deepcopy(self.inner, host).cpu()
        model.load_state_dict({name.removeprefix(PREFIX): weight for name, weight in weights.items()}, strict=False)
        self._restore_quantized(model.get_base_model())
        return model

    def _restore_quantized(self, causal: Any) -> None:
        """Adapters are merged into the base's own weights, as they are when a snapshot or the adapter is loaded."""
        layers: Any = {name: layer for name, layer in causal.named_modules() if isinstance(layer, QuantizedLinear)}
        if not layers:
            return
        base = load_hf_model(self._base, keep_dtype=True)
        for name, layer in layers.items():
            layer.__class__ = nn.Linear
            layer.weight = base.get_submodule(name.removesuffix(".base_layer")).weight

    def write(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        model = merged(self._cpu_copy_with(weights), dtype)
        return write_pretrained(model, folder, in_dtype(model.state_dict(), dtype), dtype)

    def _write_adapter(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        state = {name.removeprefix(PREFIX): weight for name, weight in weights.items()}
        self.inner.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        remove(folder / "README.md")  # peft's empty model card, which holds a path into the store.
        config = read_json(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": self._base_name}
        if isinstance(config["target_modules"], list):
            config["target_modules"].sort()
        write_json(folder / ADAPTER_CONFIG, config)

    @cached_property
    def _base_note(self) -> dict[str, Any]:
        return note_base(self._base, self._base_name)

    def write_trained(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        self._write_adapter(folder, weights)
        write_sampling_defaults(self.causal, folder)
        config = read_json(self._base / "config.json")
        return config | {"snakelm": {"base": self._base_note}}

    def write_extras(self, stage_folder: Path, weights: Mapping[str, Tensor]) -> None:
        self._write_adapter(stage_folder / "adapter", weights)
        write_json(stage_folder / "adapter" / ADAPTER_NOTE, self._base_note)


def _is_named(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


def _targets(base: Any, lora: LoraSettings) -> list[str] | str:
    """The `target_modules` for peft, which would itself ignore a misspelt target, and adapt vision and audio towers."""
    layers = {name: layer for name, layer in text_modules(base).items() if list(layer.parameters(recurse=False))}
    for target in lora.targets:
        if not any(_is_named(name, target) for name in layers):
            known = sorted({name.rpartition(".")[2] for name, layer in layers.items() if _is_adaptable(layer)})
            close = difflib.get_close_matches(target, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"They are {', '.join(known)}."
            raise UserError(f"lora.targets: none of the model's text layers is called {target}. {hint}")
    if not has_towers(base.config):
        return list(lora.targets) or "all-linear"
    if lora.targets:
        names = [name for name in layers if any(_is_named(name, target) for target in lora.targets)]
    else:
        head = base.get_output_embeddings()
        names = [name for name, layer in layers.items() if isinstance(layer, nn.Linear) and layer is not head]
    # It must be a regex: peft shortens a list to suffixes, which the towers' layers have too.
    patterns = {re.escape(name) for name in names}
    if not any(re.search(r"\d", target) for target in lora.targets):
        patterns = {re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", pattern) for pattern in patterns}
    return "|".join(sorted(patterns))


def _is_adaptable(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | nn.Embedding | Conv1D)


def _trained_rows(
    start: SavedModel, base: Any, lora: LoraSettings, added_words: Sequence[int]
) -> dict[str, list[int]] | None:
    """The `trainable_token_indices` for peft: the embedding rows of new special tokens and of added tokens.

    With those rows frozen, a base model could not learn to end its turn.
    """
    settings = start.model.settings
    rows = set(settings.new_markers if isinstance(settings, HubSettings) else ())
    if start.training.chat is None and not rows:
        rows = set(start.tokenizer.special_ids.values())
    rows.update(added_words)
    embedding = base.get_input_embeddings()
    head = base.get_output_embeddings()
    names = [name for name, layer in base.named_modules() if layer in (embedding, head)]
    adapted = [name for name in names if any(_is_named(name, target) for target in lora.targets)]
    if not is_tied(base):
        return {name: sorted(rows) for name in names if rows and name not in adapted} or None
    if adapted and not isinstance(settings, HubSettings):
        raise UserError(f"lora.targets: {adapted[0]} needs a model without model.tie_embeddings. Remove that target.")
    return {names[0]: sorted(rows)} if rows and not adapted else None


def load_with_lora(
    folder: Path,
    changes: Mapping[str, Any],
    lora: LoraSettings,
    seed: int,
    base_name: str | None,
    *,
    chats: bool = False,
    added_words: Sequence[int] = (),
) -> SavedModel:
    """Loads a model folder, freezes it and adds new LoRA adapters. The embeddings of `added_words` are trained too."""

    def frozen(settings: ModelSettings) -> HubModel:
        return HubModel(settings, load_hf_model(folder, keep_dtype=True), plain_head=True)

    start = load_model(folder, changes, to_train=True, build=frozen)
    assert isinstance(start.model, HubModel)
    if chats:
        start.model.prepare_for_chats(start.tokenizer)
    base = start.model.inner
    rows = _trained_rows(start, base, lora, added_words)
    if chats and len(rows or ()) == (1 if is_tied(base) else 2):  # Else the adapter would lack the new rows.
        start.model.prepare_words(start.tokenizer, added_words)
    config = peft.LoraConfig(
        # Without a task the adapter names the model's class, by which `AutoPeftModel` loads the towers too.
        task_type=None if has_towers(base.config) else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=2 * lora.rank if lora.alpha == "auto" else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(base, lora),
        trainable_token_indices=rows,
    )
    torch.manual_seed(seed)
    try:
        inner = peft.get_peft_model(base, config)
    except ValueError as error:
        raise UserError(f"lora.targets: {error}") from None
    model = LoraModel(start.model.settings, inner, folder, base_name)
    if lora.quantize and not quantize_layers(model.blocks, lora.quantize):
        raise UserError(
            f"lora.quantize: the model has no linear layer whose inputs are a multiple of {BLOCK}. Remove it."
        )
    return replace(start, model=model)


def load_merged(folder: Path, settings: ModelSettings, adapter: Path | None) -> HubModel:
    """Loads a LoRA snapshot, or a model folder with an `adapter` merged into it in the folder's own precision."""
    model = load_hf_model(folder)
    if adapter:
        precision = TrainingInfo.read(read_json(folder / "config.json")["snakelm"]["training"]).precision
        model = with_adapter(model, adapter, DTYPES[precision]).float()
    return HubModel(settings, model, plain_head=has_plain_head(settings))

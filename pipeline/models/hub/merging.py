"""Merges a PEFT adapter into its base model, whether snakelm trained it or another tool did."""

import re
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from pipeline.models.hub.parts import has_towers, text_model
from pipeline.models.hub.precision import round_stochastically

ADAPTER = "default"
WRAPPED = "base_model.model."


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def _untie_if_adapted(model: Any) -> None:
    """Unties the embedding from the head if an adapter changes only one of them."""
    head = model.get_output_embeddings()
    if any(isinstance(layer, BaseTunerLayer) for layer in (model.get_input_embeddings(), head)) and is_tied(model):
        head = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


@torch.no_grad()
def merged(adapted: Any, dtype: torch.dtype) -> Any:
    """Merges the adapter, and returns the model in `dtype`. The base's own tensors are never overwritten.

    To save memory, only one layer at a time is upcast to float32. The stochastic rounding has a fixed seed.
    """
    _untie_if_adapted(adapted.get_base_model())
    generator = torch.Generator().manual_seed(0)
    for layer in adapted.modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        weights = list(layer.get_base_layer().parameters(recurse=False))
        for weight in weights:
            # Trained rows replace those of the base, so the rest of an embedding needs no float32.
            exact = (
                torch.promote_types(dtype, weight.dtype) if isinstance(layer, TrainableTokensLayer) else torch.float32
            )
            weight.data = weight.data.to(exact, copy=True)
        layer.merge()
        for weight in weights:
            weight.data = round_stochastically(weight.data, dtype, generator)
    for layer in [layer for layer in adapted.modules() if isinstance(layer, ModulesToSaveWrapper)]:
        layer.original_module = layer.modules_to_save[ADAPTER]
    model = adapted.unload()
    for weight in model.parameters():
        weight.data = round_stochastically(weight.data, dtype, generator)
    if not is_tied(model):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _fit_vocabulary(model: Any, weights: dict[str, Tensor]) -> None:
    """Resizes the embedding for an adapter that was trained with added tokens, and so has a larger one."""
    embedding = model.get_input_embeddings()
    name = next(name for name, layer in model.named_modules() if layer is embedding).rpartition(".")[2]
    for key, weight in weights.items():
        if re.search(rf"\.{name}\.(\w+\.)*weight$", key) and len(weight) != embedding.num_embeddings:
            model.resize_token_embeddings(len(weight), mean_resizing=False)


def _below_text_model(model: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, str]:
    """Maps the layer names of an adapter that was trained on the text model alone into the multimodal model."""
    text = next(name for name, layer in model.named_modules() if layer is text_model(model))
    if not has_towers(model.config) or any(f".{text.rpartition('.')[2]}." in key for key in weights):
        return {}
    own = {f"model.{name}": f"{text}.{name}" for name, _ in text_model(model).named_modules()} | {"lm_head": "lm_head"}
    chosen = [new for old, new in own.items() if any(key.startswith(f"{WRAPPED}{old}.lora_") for key in weights)]
    config.target_modules = "|".join(map(re.escape, chosen))
    if isinstance(rows := getattr(config, "trainable_token_indices", None), dict):
        config.trainable_token_indices = {own.get(name, name): ids for name, ids in rows.items()}
    return {r"^model\.": f"{text}."}


def with_adapter(model: Any, folder: Path, dtype: torch.dtype) -> Any:
    """The model with the adapter of this folder merged into it."""
    config = peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise ValueError(f"an adapter of the kind {config.peft_type.value} cannot be merged into its base")
    weights = peft.load_peft_weights(str(folder), "cpu")
    with torch.random.fork_rng(devices=[]):
        _fit_vocabulary(model, weights)
        renaming = _below_text_model(model, config, weights)
        adapted = peft.PeftModel(model, config, ADAPTER)
        found = adapted.load_adapter(str(folder), ADAPTER, torch_device="cpu", key_mapping=renaming or None)
    # peft saves a resized embedding twice, and reads only one of the two.
    if strays := [key for key in (*found.unexpected_keys, *found.missing_keys) if ".modules_to_save." not in key]:
        raise ValueError(f"the adapter doesn't fit its base, as at {strays[0].removeprefix(WRAPPED)}")
    return merged(adapted, dtype).requires_grad_()

"""Finds the text model inside a `transformers` model, and the vision or audio towers beside it."""

from typing import Any

from torch import Tensor, nn


def has_towers(config: Any) -> bool:
    return config.get_text_config() is not config


def text_model(model: Any) -> Any:
    """The text decoder, from the embedding to the last hidden states."""
    return (model.get_decoder() if has_towers(model.config) else model).base_model


def text_modules(model: Any) -> dict[str, nn.Module]:
    """The modules of the text model and of the head, by their names in the whole model."""
    own = {*text_model(model).modules(), *model.get_output_embeddings().modules()}
    return {name: module for name, module in model.named_modules() if module in own or not has_towers(model.config)}


def tower_weights(model: Any) -> dict[str, Tensor]:
    text = {id(weight) for module in text_modules(model).values() for weight in module.parameters(recurse=False)}
    return {name: weight for name, weight in model.named_parameters() if id(weight) not in text}


def blocks_of(model: Any) -> nn.ModuleList:
    lists = [module for module in text_modules(model).values() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda modules: sum(weight.numel() for weight in modules.parameters()))


def logit_cap(model: Any) -> float:
    """The final logit soft cap c, which makes the logits c·tanh(z/c). It is 0 if the model has none."""
    return float(getattr(model.config.get_text_config(), "final_logit_softcapping", None) or 0)

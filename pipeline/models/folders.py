"""Model folders: `config.json`, `model.safetensors`, the tokenizer and a model card. They are self-contained."""

import importlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pipeline.config.loading import changed_model
from pipeline.config.models import ModelSettings, saved_settings
from pipeline.errors import UserError
from pipeline.models.base import LanguageModel, build_model
from pipeline.store.atomic import replacing, write_json
from pipeline.store.manifests import FORMAT_VERSION, read_versioned
from pipeline.tokenization.base import ChatStyle, Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Training:
    """What a folder says of how its weights came about."""

    stage: str
    step: int
    tokens: int
    val_loss: float | None
    """None for a model that came from elsewhere."""
    seq_len: int
    """The pretraining length: the default window for scoring."""
    chat: ChatStyle | None


@dataclass(frozen=True)
class SavedModel:
    model: LanguageModel
    tokenizer: Tokenizer
    training: Training


def _card(model: LanguageModel, training: Training, *, stock: bool) -> str:
    settings, kind = model.settings, "chat model" if training.chat else "base model"
    library = "library_name: transformers\n" if stock else ""
    origin = "These are the weights that training starts from.\n\n"
    if training.val_loss is not None:
        origin = (
            f"These are the weights of the stage `{training.stage}` after {training.step:,} steps and "
            f"{training.tokens:,} tokens. Their validation loss is {training.val_loss:.4f}.\n\n"
        )
    return (
        f"---\n{library}pipeline_tag: text-generation\ntags: [snakelm]\n---\n\n"
        f"# A small {settings.arch} {kind}\n\n"
        f"Saved by snakelm: {model.parameter_counts()['parameters']:,} parameters in "
        f"{settings.layers} layers of width {settings.width}.\n\n{origin}"
        f'    snakelm generate THIS_FOLDER {"--chat " if training.chat else ""}--prompt "Hello"\n\n'
        "A model of this size makes things up, and repeats the faults of its training text.\n"
    )


def save_model(
    folder: Path,
    model: LanguageModel,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    training: Training,
    settings: ModelSettings | None = None,
) -> None:
    """Save `weights`, which are a `trained_state` of `model` from any step."""
    stops = tokenizer.stop_ids(chat=training.chat is not None)
    ours = {
        "format_version": FORMAT_VERSION,
        "model": (settings or model.settings).dump(without={"size"}),
        "training": asdict(training),
    }
    with replacing(folder) as scratch:
        tokenizer.save(scratch, training.chat)
        stock = model.write(scratch, weights)
        ids = {"bos_token_id": None, "pad_token_id": None} | stock | {"eos_token_id": stops[0]}
        write_json(scratch / "config.json", stock | ids | {"snakelm": ours})
        write_json(scratch / "generation_config.json", {"eos_token_id": stops, "pad_token_id": tokenizer.end_of_text})
        (scratch / "README.md").write_text(_card(model, training, stock=bool(stock)), encoding="utf-8")


def _built(folder: Path, settings: ModelSettings, tokenizer: Tokenizer) -> LanguageModel:
    if load := getattr(importlib.import_module(settings.module), "load", None):
        return load(settings, folder)
    with torch.random.fork_rng(devices=[]):
        model = build_model(settings, tokenizer)
    model.load_state_dict(model.import_weights(load_file(folder / "model.safetensors")))
    return model


def load_model(folder: Path, changes: Mapping[str, Any] | None = None, *, to_train: bool = False) -> SavedModel:
    """On the CPU, in evaluation mode. `changes` are model keys that leave the shape alone."""
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder}: is not a model folder: it has no config.json. Try results/sft/model.")
    ours = read_versioned(folder / "config.json", "snakelm")
    try:
        tokenizer, settings = load_tokenizer(folder), changed_model(saved_settings(ours["model"]), changes or {})
        model = _built(folder, settings if to_train else settings.portable(), tokenizer)
        chat = ours["training"]["chat"]
        training = Training(**ours["training"] | {"chat": ChatStyle(**chat) if chat else None})
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError, ValidationError) as error:
        fault = "doesn't fit the changed settings" if changes else "is incomplete or damaged"
        raise UserError(f"{folder}: {fault}: {' '.join(str(error).split())[:300]}") from None
    return SavedModel(model.eval(), tokenizer, training)

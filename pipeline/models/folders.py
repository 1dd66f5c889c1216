"""Model folders: `config.json`, `model.safetensors`, the tokenizer and a model card. They are self-contained."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.config.models import ModelSettings, model_settings
from pipeline.errors import UserError
from pipeline.models.base import LanguageModel, build_model
from pipeline.store.atomic import replacing, write_json
from pipeline.store.manifests import FORMAT_VERSION, read_versioned
from pipeline.tokenization.base import END_OF_TEXT, TURN_END, ChatStyle, Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Training:
    """What a folder says of how its weights came about."""

    stage: str
    step: int
    tokens: int
    val_loss: float
    seq_len: int
    """The pretraining length: the default window for scoring."""
    chat: ChatStyle | None


@dataclass(frozen=True)
class SavedModel:
    model: LanguageModel
    tokenizer: Tokenizer
    training: Training


def _card(model: LanguageModel, training: Training) -> str:
    settings, kind = model.settings, "chat model" if training.chat else "base model"
    library = "library_name: transformers\n" if model.saved_config() else ""
    return (
        f"---\n{library}pipeline_tag: text-generation\ntags: [snakelm]\n---\n\n"
        f"# A small {settings.arch} {kind}\n\n"
        f"Trained with snakelm: {sum(weight.numel() for weight in model.parameters()):,} parameters in "
        f"{settings.layers} layers of width {settings.width}.\n\n"
        f"These are the weights of the stage `{training.stage}` after {training.step:,} steps and "
        f"{training.tokens:,} tokens. "
        f"Their validation loss is {training.val_loss:.4f} nats per token.\n\n"
        f'    snakelm generate THIS_FOLDER {"--chat " if training.chat else ""}--prompt "Hello"\n\n'
        "A model of this size makes things up, and repeats the faults of its training text.\n"
    )


def save_model(
    folder: Path, model: LanguageModel, weights: Mapping[str, Tensor], tokenizer: Tokenizer, training: Training
) -> None:
    """Save `weights`, which are a state dict of `model` from any step."""
    stops = [tokenizer.special_ids[marker] for marker in ((TURN_END, END_OF_TEXT) if training.chat else (END_OF_TEXT,))]
    ids = {"bos_token_id": None, "eos_token_id": stops[0], "pad_token_id": None}
    ours = {
        "format_version": FORMAT_VERSION,
        "model": model.settings.dump(without={"size"}),
        "training": asdict(training),
    }
    with replacing(folder) as scratch:
        tokenizer.save(scratch, training.chat)
        write_json(scratch / "config.json", model.saved_config() | ids | {"snakelm": ours})
        write_json(scratch / "generation_config.json", {"eos_token_id": stops, "pad_token_id": tokenizer.end_of_text})
        tensors = {name: tensor.contiguous() for name, tensor in model.export_weights(weights).items()}
        save_file(tensors, scratch / "model.safetensors", metadata={"format": "pt"})
        (scratch / "README.md").write_text(_card(model, training), encoding="utf-8")


def load_model(folder: Path, settings: ModelSettings | None = None) -> SavedModel:
    """On the CPU, in evaluation mode. `settings` may replace the folder's with others of the same shape."""
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder}: is not a model folder: it has no config.json. Try results/sft/model.")
    ours = read_versioned(folder / "config.json", "snakelm")
    try:
        tokenizer = load_tokenizer(folder)
        with torch.random.fork_rng(devices=[]):
            model = build_model(settings or model_settings(ours["model"]), tokenizer)
        model.load_state_dict(model.import_weights(load_file(folder / "model.safetensors")))
        chat = ours["training"]["chat"]
        training = Training(**ours["training"] | {"chat": ChatStyle(**chat) if chat else None})
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError, ValidationError) as error:
        raise UserError(f"{folder}: is incomplete or damaged: {' '.join(str(error).split())[:300]}") from None
    return SavedModel(model.eval(), tokenizer, training)

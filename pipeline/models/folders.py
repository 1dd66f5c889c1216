"""Model folders: `config.json`, `model.safetensors`, the tokenizer and a model card. They are self-contained."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pipeline.config.answers import AnswerFormat
from pipeline.config.families import LORA_MODULE, saved_settings
from pipeline.config.loading import changed_model
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import is_own, load_object, save_own_code
from pipeline.devices.runtime import DTYPES
from pipeline.errors import UnavailableError, UserError
from pipeline.machine import is_out_of_memory
from pipeline.models.base import LanguageModel, build_model
from pipeline.models.card import model_card
from pipeline.models.provenance import TrainingInfo
from pipeline.store.atomic import read_json, read_json_or_empty, replacing, write_json
from pipeline.store.bases import base_places
from pipeline.store.manifests import FORMAT_VERSION, read_versioned
from pipeline.tokenization.base import Tokenizer, load_tokenizer, token_ids_of

__all__ = ["SavedModel", "TrainingInfo", "load_model", "naming_damage", "save_model"]


def precision_name(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), "fp32")


@dataclass(frozen=True)
class SavedModel:
    model: LanguageModel
    tokenizer: Tokenizer
    training: TrainingInfo

    @property
    def answers(self) -> AnswerFormat:
        return self.training.answers or AnswerFormat()


def _generation_config(folder: Path, tokenizer: Tokenizer, training: TrainingInfo) -> dict[str, Any]:
    """The content of `generation_config.json`. It keeps the sampling defaults that the model has written there."""
    stops = tokenizer.stop_ids(chat=training.chat is not None)
    # `generate` masks the padding token out of a prompt, so it must differ from the BOS token.
    padding = stops[0] if tokenizer.end_of_text in token_ids_of(tokenizer.bos_ids()) else tokenizer.end_of_text
    is_greedy = training.answers and not training.answers.temperature()
    sampling = {} if is_greedy else read_json_or_empty(folder / "generation_config.json")
    return {"pad_token_id": padding, **sampling, "eos_token_id": stops}


def save_model(
    folder: Path,
    model: LanguageModel,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    training: TrainingInfo,
    settings: ModelSettings | None = None,
    *,
    whole: bool = True,
) -> None:
    """Writes a model folder. `weights` is the model's `trained_state` from any step.

    Unless the folder is `whole`, frozen weights may be left out, as in a LoRA snapshot.
    """
    dtype = DTYPES[training.precision]
    ours = {
        "format_version": FORMAT_VERSION,
        "model": (settings or model.settings).dump(without={"size"}),
        "training": asdict(training),
    }
    with replacing(folder) as scratch:
        tokenizer.save(scratch, training.chat)
        stock = (model.write if whole else model.write_trained)(scratch, weights, dtype)
        ours |= stock.pop("snakelm", {})
        if stock:
            stock["dtype"] = str(dtype).removeprefix("torch.")
        generation = _generation_config(scratch, tokenizer, training) if tokenizer.has_text else {}
        ids = {"bos_token_id": None, "pad_token_id": None, **stock}
        ids["eos_token_id"] = generation["eos_token_id"][0] if generation else None
        write_json(scratch / "config.json", stock | ids | {"snakelm": ours})
        write_json(scratch / "generation_config.json", generation)
        card = model_card(model, training, stock=bool(stock), has_text=tokenizer.has_text)
        (scratch / "README.md").write_text(card, encoding="utf-8")
        if is_own(model.settings.arch):
            save_own_code(model.settings.modules(), scratch)


def save_answer_format(folder: Path, answers: AnswerFormat) -> None:
    config = read_json(folder / "config.json")
    config["snakelm"]["training"]["answers"] = asdict(answers)
    write_json(folder / "config.json", config)


def _mapped_network(folder: Path, settings: ModelSettings) -> LanguageModel | None:
    if settings.mapped_model and not base_places(folder):
        with suppress(UnavailableError):
            model: LanguageModel = load_object(settings.mapped_model)(settings, folder)
            return model
    return None


def _load_network(folder: Path, settings: ModelSettings, tokenizer: Tokenizer, adapter: Path | None) -> LanguageModel:
    load = getattr(importlib.import_module(settings.network_module()), "load", None)
    if adapter or base_places(folder):
        merged = importlib.import_module(LORA_MODULE).load_merged(folder, settings, adapter)
        if load:
            return merged
        weights = dict(merged.inner.named_parameters())
    elif load:
        return load(settings, folder)
    else:
        weights = load_file(folder / "model.safetensors")
    with torch.random.fork_rng(devices=[]):
        model = build_model(settings, tokenizer)
    model.load_state_dict(model.import_weights(weights))
    return model


@contextmanager
def naming_damage(folder: Path, fault: str = "is incomplete or damaged") -> Iterator[None]:
    """Turns the errors of reading a damaged folder into a `UserError` that names the folder."""
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{folder}: {fault}: {' '.join(str(error).split())[:300]}") from None


def load_model(
    folder: Path,
    changes: Mapping[str, Any] | None = None,
    *,
    to_train: bool = False,
    to_decode: bool = False,
    build: Callable[[ModelSettings], LanguageModel] | None = None,
    adapter: Path | None = None,
) -> SavedModel:
    """Loads a model folder on the CPU, in evaluation mode.

    `changes` overrides model keys that don't affect the weights' shapes. `build` replaces the family's own way of
    loading the network. `adapter` is the folder of a LoRA adapter to merge into the weights. `to_decode` allows a
    family's `mapped_model`, which starts sooner and must stay on the CPU.
    """
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder}: is not a model folder: it has no config.json. Try results/sft/model.")
    ours = read_versioned(folder / "config.json", "snakelm")
    with naming_damage(folder, "doesn't fit the changed settings" if changes else "is incomplete or damaged"):
        tokenizer = load_tokenizer(folder)
        settings = changed_model(saved_settings(ours["model"], folder), changes or {})
        settings = settings if to_train else settings.portable()
        model = _mapped_network(folder, settings) if to_decode else None
        if model is None:
            model = build(settings) if build else _load_network(folder, settings, tokenizer, adapter)
        training = TrainingInfo.read(ours["training"])
    return SavedModel(model.eval(), tokenizer, training)

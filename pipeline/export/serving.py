"""Writes the GGUF file and the Modelfile for llama.cpp and Ollama, and checks before training that this will work."""

import logging
from collections.abc import Iterable
from pathlib import Path

from pipeline.export.architectures.registry import ARCHITECTURES, LLAMA
from pipeline.export.gguf_file import write_gguf
from pipeline.export.gguf_model import GgufModel
from pipeline.export.gguf_tokenizer import ServedTokenizer
from pipeline.export.modelfile import DEFAULT_CONTEXT, Modelfile
from pipeline.export.sampling import ServedSampling
from pipeline.models.provenance import TrainingInfo
from pipeline.store.manifests import read_versioned
from pipeline.tokenization.base import ChatStyle

log = logging.getLogger(__name__)


def _warn(gguf_model: GgufModel | None, tokenizer: ServedTokenizer, modelfile: Modelfile) -> list[str]:
    caveats = [*(gguf_model.caveats if gguf_model else ()), *tokenizer.caveats(), *modelfile.caveats()]
    for caveat in caveats:
        log.warning(f"Warning: {caveat}")
    return caveats


def check(model: Path | str, tokenizer_folder: Path, chat: ChatStyle | None, lora_targets: Iterable[str] = ()) -> None:
    """Raises `UserError` if the model or its tokenizer cannot be exported, and logs the warnings of an export.

    `model` is the folder that training starts from, or the architecture of a new model.
    """
    gguf_model = GgufModel(model) if isinstance(model, Path) else None
    if gguf_model:
        gguf_model.check_lora(lora_targets)
    architecture = gguf_model.architecture if gguf_model else ARCHITECTURES.get(str(model), LLAMA)
    tokenizer = ServedTokenizer(tokenizer_folder, chat, architecture)
    _warn(gguf_model, tokenizer, Modelfile(tokenizer))


def write_served(folder: Path, gguf: Path, modelfile: Path, kind: str, threads: int = 1, seq_len: int = 0) -> None:
    """Writes a model folder as a GGUF file of the type `kind`, and its Modelfile.

    The context that they set holds the longest rows that the model was trained on. An older folder doesn't record their
    length, so the caller passes that of the last stage as `seq_len`.
    """
    training = TrainingInfo.read(read_versioned(folder / "config.json", "snakelm")["training"])
    gguf_model = GgufModel(folder)
    tokenizer = ServedTokenizer(folder, training.chat, gguf_model.architecture, gguf_model.vocab_size)
    sampling = ServedSampling.read(folder, training.answers)
    for_ollama = Modelfile(tokenizer)
    caveats = _warn(gguf_model, tokenizer, for_ollama)
    context = min(gguf_model.context, max(DEFAULT_CONTEXT, training.seq_len, training.longest_seq_len, seq_len))
    write_gguf(folder, gguf_model, tokenizer.fields() | sampling.fields(context), gguf, kind, threads)
    modelfile.write_text(for_ollama.text(gguf.name, context, sampling, caveats), encoding="utf-8")

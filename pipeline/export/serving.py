"""The files for llama.cpp and Ollama, and the check that a model can have them."""

import logging
from collections.abc import Iterable
from pathlib import Path

from pipeline.export.gguf_file import write_gguf
from pipeline.export.gguf_network import Network
from pipeline.export.gguf_tokenizer import ServedTokenizer
from pipeline.export.modelfile import USUAL_CONTEXT, Modelfile
from pipeline.store.manifests import read_versioned
from pipeline.tokenization.base import ChatStyle

log = logging.getLogger(__name__)


def _warn(network: Network | None, tokenizer: ServedTokenizer, modelfile: Modelfile) -> list[str]:
    caveats = [*(network.caveats if network else ()), *tokenizer.caveats(), *modelfile.caveats()]
    for caveat in caveats:
        log.warning(f"Warning: {caveat}")
    return caveats


def check(model: Path | str, tokenizer_folder: Path, chat: ChatStyle | None, lora_targets: Iterable[str] = ()) -> None:
    """`model` is the folder that training starts from, or the architecture of a new model."""
    network = Network(model) if isinstance(model, Path) else None
    if network:
        network.check_lora(lora_targets)
    tokenizer = ServedTokenizer(tokenizer_folder, chat)
    _warn(network, tokenizer, Modelfile(tokenizer, network.name if network else str(model)))


def write_served(folder: Path, gguf: Path, modelfile: Path, kind: str, threads: int = 1) -> None:
    training = read_versioned(folder / "config.json", "snakelm")["training"]
    network = Network(folder)
    chat = ChatStyle(**training["chat"]) if training["chat"] else None
    tokenizer = ServedTokenizer(folder, chat, network.vocab_size)
    for_ollama = Modelfile(tokenizer, network.name)
    caveats = _warn(network, tokenizer, for_ollama)
    write_gguf(folder, network, tokenizer, gguf, kind, threads)
    context = min(network.fixed_context or network.context, max(USUAL_CONTEXT, training["seq_len"]))
    modelfile.write_text(for_ollama.text(gguf.name, context, caveats), encoding="utf-8")

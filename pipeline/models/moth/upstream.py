"""Imports and exports the folders of upstream's tiny-agent. They hold our tensors, except for the hash multipliers."""

import json
import shutil
from pathlib import Path

import tokenizers
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from pipeline.errors import UserError
from pipeline.models.base import write_tensors
from pipeline.models.folders import SavedModel, TrainingInfo, naming_damage
from pipeline.models.moth.layout import TOKENIZER, TinyAgentLayout, upstream_config
from pipeline.models.moth.network import Moth
from pipeline.store.atomic import read_json, write_json
from pipeline.tokenization.base import END_OF_TEXT, THINKING, THINKING_END, TURN_END, TURN_START, ChatStyle
from pipeline.tokenization.foreign import ForeignMetadata, ForeignTokenizer

WINDOW = 2048
SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
ALIASES = {THINKING: "<think>", THINKING_END: "</think>"}
TEMPLATE = Path(__file__).with_name("chat.jinja").read_text(encoding="utf-8")


def _is_seeded(name: str) -> bool:
    """Upstream doesn't save the hash multipliers, but draws them from a fixed seed, as a new `Engram` does."""
    return name.endswith("engram.multipliers")


def _tokenizer(path: Path, vocab_size: int) -> ForeignTokenizer:
    """Wraps upstream's tokenizer without adding a token.

    If it has no `<|im_start|>` and `<|im_end|>`, roles are written as plain text, and its EOS token ends an answer.
    """
    try:
        description = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
        inner = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # The library raises bare exceptions.
        raise UserError(f"{path}: cannot load it as a tokenizer: {error}") from None
    if (ids := max(inner.get_vocab().values()) + 1) > vocab_size:
        raise UserError(f"{path}: has {ids:,} ids, and the model only {vocab_size:,}. It is another model's.")
    added = {token.content: index for index, token in inner.get_added_tokens_decoder().items()}
    separator = next((name for name in SEPARATORS if name in added), None)
    if separator is None:
        raise UserError(f"{path}: needs a token that ends a text among its added_tokens: {', '.join(SEPARATORS)}")
    has_turns = TURN_START in added and TURN_END in added
    end = TURN_END if has_turns else separator
    aliases = {ours: theirs for ours, theirs in ALIASES.items() if theirs in added}
    facts = ForeignMetadata({"eos_token": end}, separator, [added[end]], True, aliases, vocab_size)
    return ForeignTokenizer(inner, facts, f"{{%- set has_turns = {json.dumps(has_turns)} -%}}\n{TEMPLATE}")


def adopt_tokenizer(name: str) -> ForeignTokenizer:
    files = TinyAgentLayout().inputs(Path(name))
    with naming_damage(Path(name)), safe_open(files["model.safetensors"], "pt") as saved:
        return _tokenizer(files[TOKENIZER], saved.get_slice("embed.weight").get_shape()[0])


def adopt(name: str, *, chats: bool) -> tuple[SavedModel, None]:
    folder = Path(name)
    layout = TinyAgentLayout()
    settings = layout.settings(folder)
    files = layout.inputs(folder)
    with naming_damage(folder):
        saved = load_file(files["model.safetensors"])
        vocab_size = len(saved["embed.weight"])
        tokenizer = _tokenizer(files[TOKENIZER], vocab_size)
        with torch.random.fork_rng(devices=[]):
            model = Moth(settings, torch.arange(vocab_size))
        seeded = {key: tensor for key, tensor in model.state_dict().items() if _is_seeded(key)}
        model.load_state_dict(seeded | model.import_weights(saved))
    style = ChatStyle() if TURN_END in tokenizer.special_ids else None
    training = TrainingInfo("start", 0, 0, None, min(WINDOW, settings.max_seq_len), style)
    return SavedModel(model.eval(), tokenizer, training), None


def export(source: Path, target: Path) -> None:
    """Writes the snakelm model folder `source` in upstream's layout."""
    tensors = {name: one for name, one in load_file(source / "model.safetensors").items() if not _is_seeded(name)}
    settings = read_json(source / "config.json")["snakelm"]["model"]
    write_json(target / "base" / "config.json", upstream_config(settings, len(tensors["embed.weight"])))
    write_tensors(target / "base", tensors, torch.bfloat16)
    shutil.copyfile(source / TOKENIZER, target / TOKENIZER)

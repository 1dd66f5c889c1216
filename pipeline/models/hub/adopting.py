"""Takes in a model of the Hub or a `transformers` folder. What it can do is measured, not looked up by its name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoTokenizer
from yaml import YAMLError

from pipeline.errors import UserError
from pipeline.machine import is_out_of_memory
from pipeline.models.folders import SavedModel, Training, precision_name
from pipeline.models.hub.markers import add_rows, prepare_markers
from pipeline.models.hub.network import HubModel, from_pretrained, loading_options
from pipeline.models.hub.settings import HubSettings
from pipeline.models.provenance import Lineage
from pipeline.tokenization import foreign
from pipeline.tokenization.base import ChatStyle

USUAL_CONTEXT, LONGEST_WINDOW = 2048, 1024
LICENCE_KEYS = ("license", "license_name", "license_link")


def _agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and float((first - second).abs().max()) <= 1e-4 * float(first.abs().max())


@torch.no_grad()
def _abilities(model: Any) -> dict[str, bool]:
    rows = torch.randint(model.get_input_embeddings().num_embeddings, (2, 16), generator=torch.Generator())
    alone = model(input_ids=rows, use_cache=False).logits
    hidden = model.base_model(input_ids=rows, use_cache=False)[0]
    weight = model.get_output_embeddings().weight
    softens = getattr(model.config.get_text_config(), "final_logit_softcapping", None)  # Small logits wouldn't show it.
    plain = hidden.shape[-1] == weight.shape[1] and _agree(alone, hidden @ weight.T) and not softens
    try:
        positions = torch.arange(16).repeat(2)[None]
        packed = model(input_ids=rows.view(1, -1), position_ids=positions, use_cache=False).logits.view_as(alone)
    except (TypeError, ValueError, RuntimeError):
        return {"plain_head": plain, "keeps_apart": False}
    return {"plain_head": plain, "keeps_apart": _agree(alone, packed)}


def _pinned(name: str) -> tuple[str, str | None]:
    """A branch can move, so all files come from the commit that it has now."""
    if Path(name).is_dir():
        return name, None
    location, _, revision = name.partition("@")
    return location, Path(hf_hub_download(location, "config.json", revision=revision or None)).parent.name


@contextmanager
def _naming_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise many types, bare ones too.
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0][:300]
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own. If you trust that, set trust_remote_code: true (--trust-remote-code)."
        raise UserError(f"{name}: cannot load it as a model folder or a Hub model: {reason}") from None


def adopt_tokenizer(name: str) -> foreign.ForeignTokenizer:
    """For chats, without the weights."""
    with _naming_failure(name):
        location, commit = _pinned(name)
        theirs = AutoTokenizer.from_pretrained(location, revision=commit, **loading_options())
        return foreign.adopt(theirs, [], chats=True)


def _lineage(location: str, commit: str | None) -> Lineage:
    """From the metadata of its card, where it has one."""
    try:
        card = (
            Path(location, "README.md") if commit is None else hf_hub_download(location, "README.md", revision=commit)
        )
        facts = metadata_load(card) or {}
    except (OSError, ValueError, EntryNotFoundError, YAMLError):
        facts = {}
    return Lineage(location if commit else None, {key: facts[key] for key in LICENCE_KEYS if facts.get(key)})


def adopt(name: str, *, chats: bool) -> tuple[SavedModel, str | None]:
    """`name` may end in `@revision`. Also returns the Hub's commit. The matrices are as narrow as they came."""
    with _naming_failure(name):
        location, commit = _pinned(name)
        inner = from_pretrained(location, commit, narrow=True).eval()
        theirs = AutoTokenizer.from_pretrained(location, revision=commit, **loading_options())
        stops = inner.generation_config.eos_token_id
        tokenizer = foreign.adopt(theirs, [stops] if isinstance(stops, int) else stops or [], chats=chats)
    precision = precision_name(inner.config.dtype)
    new_markers = prepare_markers(inner, tokenizer) if chats else ()
    add_rows(inner, tokenizer)
    config = inner.config.get_text_config()
    settings = HubSettings(
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        max_seq_len=getattr(config, "max_position_embeddings", None) or USUAL_CONTEXT,
        weights=inner.num_parameters(),
        new_markers=new_markers,
        awaits_chats=not chats,
        **_abilities(inner),
    )
    chat = ChatStyle() if tokenizer.template else None
    window = min(LONGEST_WINDOW, settings.max_seq_len)
    training = Training("start", 0, 0, None, window, chat, precision, _lineage(location, commit))
    return SavedModel(HubModel(settings, inner, plain_head=settings.plain_head).eval(), tokenizer, training), commit

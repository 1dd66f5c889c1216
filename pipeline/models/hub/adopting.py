"""Imports a Hub model, a `transformers` folder or a PEFT adapter, and probes what its network supports."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from transformers import AutoTokenizer
from yaml import YAMLError

from pipeline.config.foreign import own_base
from pipeline.models.folders import SavedModel, TrainingInfo, load_model, precision_name
from pipeline.models.hub.capabilities import probe_capabilities
from pipeline.models.hub.fast_kernels import missing_kernels_hint
from pipeline.models.hub.markers import grow_embeddings, prepare_markers
from pipeline.models.hub.merging import with_adapter
from pipeline.models.hub.network import HubModel, has_plain_head
from pipeline.models.hub.precision import upcast_all_but_matrices
from pipeline.models.hub.pretrained import from_pretrained, loading_options
from pipeline.models.hub.settings import HubSettings
from pipeline.models.hub.sources import ModelSource, ModelSources, reporting_load_errors, resolve_sources
from pipeline.models.provenance import Lineage
from pipeline.store.atomic import read_json
from pipeline.tokenization import foreign
from pipeline.tokenization.base import ChatStyle, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 2048
MAX_SCORING_WINDOW = 1024
LICENCE_KEYS = ("license", "license_name", "license_link")


def _tokenizer(sources: ModelSources, stops: list[int], *, chats: bool) -> foreign.ForeignTokenizer:
    source = sources.first_with("tokenizer_config.json")
    # With mistral-common installed, `transformers` would pick a tokenizer that has no `tokenizer.json`.
    hf_tokenizer = AutoTokenizer.from_pretrained(
        source.location, revision=source.commit, mistral_format=False, **loading_options()
    )
    if not hf_tokenizer.chat_template and (older := source.file("chat_template.json")):  # `AutoTokenizer` ignores it.
        hf_tokenizer.chat_template = read_json(older)["chat_template"]
    files = {name: sources.first_with(name).file(name) for name in foreign.PROCESSOR_FILES}
    processor = {name: path.read_bytes() for name, path in files.items() if path}
    return foreign.adopt(hf_tokenizer, stops, chats=chats, processor=processor)


def adopt_tokenizer(name: str) -> Tokenizer:
    """Imports only the model's tokenizer, prepared for chats."""
    if base := own_base(Path(name)):
        return load_tokenizer(base)
    with reporting_load_errors(name):
        return _tokenizer(resolve_sources(name), [], chats=True)


def _licence(source: ModelSource) -> dict[str, Any]:
    """The licence fields of the model's card, if it has one."""
    try:
        card = source.file("README.md")
        facts = (card and metadata_load(card)) or {}
    except (OSError, ValueError, YAMLError):
        facts = {}
    return {key: facts[key] for key in LICENCE_KEYS if facts.get(key)}


def _lineage(sources: ModelSources) -> Lineage:
    on_hub = (source.location for source in (sources.named, sources.weights) if source.commit)
    return Lineage(next(on_hub, None), _licence(sources.weights) or _licence(sources.named))


def _own_with_adapter(base: Path, adapter: Path, *, chats: bool) -> SavedModel:
    """Merges an adapter into a snakelm model. The result keeps that model's family and tokenizer."""
    saved = load_model(base, to_train=True, adapter=adapter)
    chat = saved.training.chat or (ChatStyle() if chats else None)
    return replace(saved, training=replace(saved.training, stage="start", step=0, tokens=0, val_loss=None, chat=chat))


def _network(sources: ModelSources) -> Any:
    inner = from_pretrained(*sources.weights, keep_dtype=True).eval()
    if sources.adapter:
        log.info(f"it is an adapter, which is merged into the weights of {sources.weights.location}")
        inner = with_adapter(inner, sources.adapter, inner.config.dtype).eval()
        upcast_all_but_matrices(inner)
    if advice := missing_kernels_hint(inner):
        log.info(advice)
    return inner


def adopt(name: str, *, chats: bool) -> tuple[SavedModel, str | None]:
    """Imports the model `name`, which may end in `@revision`. Returns it, and its commit if it came from the Hub.

    Its weight matrices keep the dtype in which they were stored.
    """
    if base := own_base(Path(name)):
        return _own_with_adapter(base, Path(name), chats=chats), None
    with reporting_load_errors(name):
        sources = resolve_sources(name)
        inner = _network(sources)
        stops = inner.generation_config.eos_token_id
        tokenizer = _tokenizer(sources, [stops] if isinstance(stops, int) else stops or [], chats=chats)
    precision = precision_name(inner.config.dtype)
    new_markers = prepare_markers(inner, tokenizer) if chats else ()
    grow_embeddings(inner, tokenizer)
    config = inner.config.get_text_config()
    settings = HubSettings(
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        max_seq_len=getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT,
        weights=inner.num_parameters(),
        new_markers=new_markers,
        awaits_chats=not chats,
        **probe_capabilities(inner),
    )
    chat = ChatStyle() if tokenizer.template else None
    window = min(MAX_SCORING_WINDOW, settings.max_seq_len)
    training = TrainingInfo("start", 0, 0, None, window, chat, precision, _lineage(sources))
    model = HubModel(settings, inner, plain_head=has_plain_head(settings)).eval()
    return SavedModel(model, tokenizer, training), sources.named.commit or sources.weights.commit

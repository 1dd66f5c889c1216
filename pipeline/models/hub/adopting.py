"""Takes in a model of the Hub, a `transformers` folder or an adapter. What it can do is measured, not looked up."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from transformers import AutoTokenizer
from yaml import YAMLError

from pipeline.config.foreign import own_base
from pipeline.models.folders import SavedModel, TrainingInfo, load_model, precision_name
from pipeline.models.hub.fast_kernels import advice_on_kernels
from pipeline.models.hub.markers import add_rows, prepare_markers
from pipeline.models.hub.merging import with_adapter
from pipeline.models.hub.network import HubModel, has_plain_head
from pipeline.models.hub.precision import widen_all_but_matrices
from pipeline.models.hub.pretrained import from_pretrained, loading_options
from pipeline.models.hub.settings import HubSettings
from pipeline.models.hub.sources import ModelSource, Sources, locate, naming_failure
from pipeline.models.hub.trials import abilities
from pipeline.models.provenance import Lineage
from pipeline.store.atomic import read_json
from pipeline.tokenization import foreign
from pipeline.tokenization.base import ChatStyle, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

USUAL_CONTEXT, LONGEST_WINDOW = 2048, 1024
LICENCE_KEYS = ("license", "license_name", "license_link")


def _tokenizer(sources: Sources, stops: list[int], *, chats: bool) -> foreign.ForeignTokenizer:
    source = sources.first_with("tokenizer_config.json")
    # With mistral-common installed, `transformers` would pick a tokenizer that has no `tokenizer.json`.
    theirs = AutoTokenizer.from_pretrained(
        source.location, revision=source.commit, mistral_format=False, **loading_options()
    )
    if not theirs.chat_template and (older := source.file("chat_template.json")):  # Only a processor reads that.
        theirs.chat_template = read_json(older)["chat_template"]
    files = {name: sources.first_with(name).file(name) for name in foreign.PROCESSOR_FILES}
    processor = {name: path.read_bytes() for name, path in files.items() if path}
    return foreign.adopt(theirs, stops, chats=chats, processor=processor)


def adopt_tokenizer(name: str) -> Tokenizer:
    """For chats, without the weights."""
    if base := own_base(Path(name)):
        return load_tokenizer(base)
    with naming_failure(name):
        return _tokenizer(locate(name), [], chats=True)


def _licence(source: ModelSource) -> dict[str, Any]:
    """From the metadata of its card, where it has one."""
    try:
        card = source.file("README.md")
        facts = (card and metadata_load(card)) or {}
    except (OSError, ValueError, YAMLError):
        facts = {}
    return {key: facts[key] for key in LICENCE_KEYS if facts.get(key)}


def _lineage(sources: Sources) -> Lineage:
    on_hub = (source.location for source in (sources.named, sources.weights) if source.commit)
    return Lineage(next(on_hub, None), _licence(sources.weights) or _licence(sources.named))


def _own_with_adapter(base: Path, adapter: Path, *, chats: bool) -> SavedModel:
    """It keeps the family and the tokenizer of its base."""
    saved = load_model(base, to_train=True, adapter=adapter)
    chat = saved.training.chat or (ChatStyle() if chats else None)
    return replace(saved, training=replace(saved.training, stage="start", step=0, tokens=0, val_loss=None, chat=chat))


def _network(sources: Sources) -> Any:
    inner = from_pretrained(*sources.weights, narrow=True).eval()
    if sources.adapter:
        log.info(f"it is an adapter, which is merged into the weights of {sources.weights.location}")
        inner = with_adapter(inner, sources.adapter, inner.config.dtype).eval()
        widen_all_but_matrices(inner)
    if advice := advice_on_kernels(inner):
        log.info(advice)
    return inner


def adopt(name: str, *, chats: bool) -> tuple[SavedModel, str | None]:
    """`name` may end in `@revision`. Also returns the Hub's commit. The matrices are as narrow as they came."""
    if base := own_base(Path(name)):
        return _own_with_adapter(base, Path(name), chats=chats), None
    with naming_failure(name):
        sources = locate(name)
        inner = _network(sources)
        stops = inner.generation_config.eos_token_id
        tokenizer = _tokenizer(sources, [stops] if isinstance(stops, int) else stops or [], chats=chats)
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
        **abilities(inner),
    )
    chat = ChatStyle() if tokenizer.template else None
    window = min(LONGEST_WINDOW, settings.max_seq_len)
    training = TrainingInfo("start", 0, 0, None, window, chat, precision, _lineage(sources))
    model = HubModel(settings, inner, plain_head=has_plain_head(settings)).eval()
    return SavedModel(model, tokenizer, training), sources.named.commit or sources.weights.commit

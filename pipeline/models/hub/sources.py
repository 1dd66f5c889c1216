"""Where the files of a model are: in a folder, or at one commit of the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError

from pipeline.config.foreign import ADAPTER_CONFIG, adapter_base, is_adapter, is_hub_name, named_base
from pipeline.errors import UserError
from pipeline.machine import is_out_of_memory

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class ModelSource(NamedTuple):
    location: str
    commit: str | None = None
    """The Hub's commit. None for a local folder."""

    def file(self, name: str) -> Path | None:
        """The local path of one of the model's files, downloaded if need be. None if there is no such file."""
        if self.commit is None:
            path = Path(self.location, name)
            return path if path.is_file() else None
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(self.location, name, revision=self.commit))
        return None


class ModelSources(NamedTuple):
    """What the user `named`, and where its `weights` are. The two differ for an adapter."""

    named: ModelSource
    weights: ModelSource
    adapter: Path | None = None

    def first_with(self, name: str) -> ModelSource:
        """Where to take a file from. An adapter's own files, such as a larger tokenizer, replace those of its base."""
        return self.named if self.adapter and self.named.file(name) else self.weights


def _pinned(name: str) -> ModelSource:
    """Resolves a Hub name to a commit, so that all files come from the same one even if the branch moves."""
    if Path(name).is_dir():
        return ModelSource(name)
    location, _, revision = name.partition("@")
    try:
        config = hf_hub_download(location, "config.json", revision=revision or None)
    except EntryNotFoundError:
        adapter = ModelSource(location, revision or "main").file(ADAPTER_CONFIG)
        if adapter is None:
            raise
        config = str(adapter)
    return ModelSource(location, Path(config).parent.name)


def resolve_sources(name: str) -> ModelSources:
    """Finds a model's or an adapter's files. `name` may end in `@revision`."""
    named = _pinned(name)
    if named.commit is None:
        folder = Path(name)
        return (
            ModelSources(named, _pinned(str(adapter_base(folder))), folder)
            if is_adapter(folder)
            else ModelSources(named, named)
        )
    config = named.file(ADAPTER_CONFIG)
    if config is None:
        return ModelSources(named, named)
    base = named_base(config.parent)
    if not is_hub_name(base):
        raise ValueError(
            f"it is an adapter for '{base}', which is no Hub name. Download it, and set base_model_name_or_path "
            f"in its {ADAPTER_CONFIG}."
        )
    if not any(map(named.file, ADAPTER_WEIGHTS)):
        raise ValueError(f"it has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}")
    return ModelSources(named, _pinned(base), config.parent)


def _reason(error: Exception) -> str:
    refusal = next((one for one in (error, error.__cause__) if isinstance(one, HfHubHTTPError)), None)
    if isinstance(refusal, GatedRepoError):
        explanation = refusal.server_message or "Access to it is restricted."
        return f"{explanation} Accept its terms on its page, then run `hf auth login` or set HF_TOKEN."
    if refusal:  # Its first line has only the status.
        return " ".join(str(refusal).split())[:500]
    if "trust_remote_code" in str(error):
        return "it needs code of its own. If you trust that, set trust_remote_code: true (--trust-remote-code)."
    return " ".join(str(error).strip().partition("\n\n")[0].split())[:300]


@contextmanager
def reporting_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise many types, bare ones too.
        if is_out_of_memory(error):
            raise
        raise UserError(f"{name}: cannot load it as a model folder or a Hub model: {_reason(error)}") from None

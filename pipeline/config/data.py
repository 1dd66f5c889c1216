"""Settings under `data:`: the sources, the split and the cleaning."""

import codecs
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)

from pipeline.config.base import BadKeyError, Settings, Unkeyed
from pipeline.config.data_roles import DATA_ROLES, SOURCE_KEYS, TRAINED_CHAT_ROLES
from pipeline.config.urls import is_ambiguous, split_url, without_secrets

Format = Literal[
    "text", "jsonl", "json", "csv", "tsv", "parquet", "xlsx", "code", "pdf", "docx", "epub", "html", "zip", "tar"
]
Fraction = Annotated[float, Field(gt=0, lt=1)]


def as_list(value: Any) -> Any:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else [value]


Strings = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class ColumnSettings(Settings):
    """Which of a source's columns hold what. A dot reaches into an object, as in `data.question`."""

    text: Strings = ()
    """The text of a document. Several columns are joined as paragraphs."""
    prompt: Strings = ()
    """The user's message, or all messages before the answer. Several columns are joined as paragraphs."""
    answer: str | None = None
    """The answer."""
    system: Strings = ()
    """The system prompt."""
    context: Strings = ()
    """What precedes the prompt, such as a passage."""
    reasoning: Strings = ()
    """The reasoning before the answer."""
    messages: str | None = None
    """A list of messages."""
    tools: str | None = None
    """The tools that the assistant may call."""
    chosen: str | None = None
    """The better answer of a preference pair, or the good sentence of a minimal pair."""
    rejected: str | None = None
    """The worse answer of a preference pair, or the bad sentence of a minimal pair."""
    choices: Strings = ()
    """A list of choices, or one column for each."""


class Source(Settings):
    """Where documents or chats come from. A bare string is a `path`."""

    # Where a source lies is unkeyed: the same bytes in another folder are the same data.
    path: Unkeyed[str | None] = Field(None, min_length=1)
    """A file, folder, glob or http(s) URL."""
    hub: Unkeyed[str | None] = Field(None, min_length=1)
    """A Hugging Face data set, or a local folder that `datasets` loads."""
    synthetic: Literal["stories", "questions", "sorting"] | None = None
    """The demo's generated stories, chats that ask about such stories, or chats that sort digits."""

    config: str | None = None
    """The Hub data set's configuration."""
    split: str = "train"
    """The Hub data set's split."""
    revision: str | None = None
    """The Hub branch, tag or commit. It is resolved to a commit once, and recorded."""
    streaming: Unkeyed[bool] = True
    """Stream the Hub data set's files. `false` downloads them into the Hub's cache, which also works offline."""
    sha256: str | None = Field(None, pattern=r"^[0-9a-fA-F]{64}$")
    """The checksum that a URL or a single file must have."""
    exclude: Unkeyed[Strings] = ()
    """Globs of files to skip in a folder or glob."""

    format: Format | None = None
    """The file format, where the extension doesn't tell it."""
    encoding: str | None = None
    """The text encoding, instead of a guess."""
    separator: str = Field("<|endoftext|>", pattern=r"^[^\r\n]*$")
    """The line that ends a document in plain text. An empty string means a blank line."""
    text_column: str | None = None
    """The column that holds the text or the messages, instead of finding it."""
    columns: ColumnSettings = ColumnSettings()
    """Which column holds what, if they don't have the usual names."""
    on_error: Literal["stop", "skip"] = "stop"
    """Whether a malformed record stops the run, or is counted and skipped."""

    max_documents: PositiveInt | None = None
    """Stop reading after this many documents or chats."""
    max_tokens: PositiveInt | None = None
    """Stop reading after about this many tokens. A token counts as 4 bytes, as the tokenizer is trained later."""
    category_filter: Strings = ()
    """Keep records whose `category` contains one of these, in any letter case."""
    weight: Unkeyed[PositiveFloat] = 1.0
    """Multiplies the source's share of an epoch. Only for text and chats."""

    @field_serializer("path", when_used="json-unless-none")
    def _stored_path(self, path: str) -> str:
        return without_secrets(path)

    @field_validator("category_filter")
    @classmethod
    def _split_on_commas(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(part.strip() for entry in entries for part in entry.split(",") if part.strip())

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'. Try utf-8, cp1252 or utf-16.") from None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.hub, self.synthetic)) != 1:
            raise ValueError("a source needs exactly one of 'path', 'hub' and 'synthetic'")
        if self.url and not split_url(self.url):
            raise BadKeyError("path", "the URL has no valid host. Write it as https://user:password@host/file.txt")
        if self.url and is_ambiguous(self.url):
            raise BadKeyError("path", "the URL has two possible hosts. Write @ as %40, and in a password / as %2F")
        for origin, keys in {
            "hub": ("config", "split", "revision", "streaming"),
            "path": ("sha256", "exclude", "format", "encoding", "separator"),
        }.items():
            for key in keys:
                if getattr(self, origin) is None and getattr(self, key) != Source.model_fields[key].default:
                    raise BadKeyError(key, f"applies only to a source with '{origin}'")
        return self

    @property
    def mapped(self) -> dict[str, tuple[str, ...]]:
        """The columns that the user named, by part."""
        named = {part: tuple(as_list(columns)) for part, columns in self.columns if columns}
        return {"text": (self.text_column,)} | named if self.text_column else named

    @property
    def url(self) -> str | None:
        return self.path if self.path and self.path.lower().startswith(("http://", "https://")) else None

    @property
    def label(self) -> str:
        """A name for manifests and reports: no absolute path, and no login, query or fragment of a URL."""
        if self.url:
            parts = urlsplit(without_secrets(self.url))
            return f"{parts.hostname}{unquote(parts.path)}"
        name = self.path or self.hub or f"synthetic {self.synthetic}"
        return PurePosixPath(name).name if name.startswith(("/", "~")) else name


def _as_sources(value: Any) -> Any:
    return [item if isinstance(item, dict | Source) else {"path": item} for item in as_list(value)]


Sources = Annotated[tuple[Source, ...], BeforeValidator(_as_sources)]


class DuplicateSettings(Settings):
    """Which documents are dropped for their length, or as copies."""

    exact_duplicates: bool = True
    """Drop a copy of an earlier document or of a validation document."""
    near_duplicates: bool = True
    """Drop a document that MinHash finds similar to an earlier one or to a validation document."""
    similarity: float = Field(0.8, ge=0.7, le=1)
    """The Jaccard similarity of word 5-grams from which two documents are near duplicates."""
    min_chars: NonNegativeInt = 0
    """Drop shorter documents."""
    max_chars: PositiveInt | None = None
    """Drop longer documents."""

    def unused(self) -> dict[str, str]:
        return {} if self.near_duplicates else {"similarity": "without near_duplicates"}


class OverlapSettings(Settings):
    """Which documents are dropped for sharing text with held-out data."""

    decontaminate: bool = True
    """Drop a training document, or a chat, that overlaps the validation text."""
    overlap: float = Field(0.5, gt=0, le=1)
    """The share of a document's n-grams, or of one validation document's, that the two must have in common."""
    ngram: int = Field(13, ge=3, le=64)
    """Words per n-gram in decontamination."""

    def unused(self) -> dict[str, str]:
        return {} if self.decontaminate else {"overlap": "without decontaminate"}


class CleanSettings(OverlapSettings, DuplicateSettings):
    """Which training documents are dropped."""

    benchmarks: Unkeyed[Sources] = ()
    """Benchmark files. A document that shares one n-gram with any of their text is dropped."""

    def unused(self) -> dict[str, str]:
        return DuplicateSettings.unused(self) | OverlapSettings.unused(self)


class ChatCleanSettings(CleanSettings):
    """Which training chats are dropped: by default, exact duplicates only."""

    near_duplicates: bool = False
    """Drop a chat that MinHash finds similar to an earlier one or to a held-out chat."""
    decontaminate: bool = False
    """Drop a chat that overlaps the held-out chats."""


class DataSeedSettings(Settings):
    """The part of `data` that a stage needs if it only shuffles or samples."""

    seed: NonNegativeInt = 0
    """The seed for splitting, sampling and mixing the data."""


class TextSplitSettings(DataSeedSettings):
    """How much of the text is held out."""

    validation_fraction: Fraction = 0.02
    """The share of the text, in bytes, that is split off."""
    max_validation_mb: PositiveFloat = 2.0
    """The cap on the text that is split off."""


class ChatSettings(DataSeedSettings):
    """How chats and pairs are cleaned, held out and rendered."""

    chat_validation_fraction: Fraction = 0.05
    """The share of the prompts that is held out."""
    max_validation_chats: PositiveInt = 2000
    """The cap on the chats that are split off."""
    include_reasoning: bool = False
    """Train an assistant's `reasoning` or `reasoning_content` too, also where chats are read as `text`."""
    chat_clean: ChatCleanSettings = ChatCleanSettings()
    """Cleaning of the chats."""


class TokenFileSettings(Settings):
    """Token files that exist already. A bare string is a `folder`, and a list of two paths `train` and `val`."""

    folder: str | None = Field(None, min_length=1)
    """A folder with `train.bin` and `val.bin`, or `train_tokens.dat` and `val_tokens.dat`."""
    train: Strings = ()
    """Instead of `folder`, the training files: a path, a glob or a list."""
    val: str | None = Field(None, min_length=1)
    """With `train`, the validation file."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.folder) == bool(self.train) or bool(self.train) != bool(self.val):
            raise ValueError("expected a folder, or both files as {train: a.bin, val: b.bin}")
        return self

    @property
    def home(self) -> Path:
        """The folder of the token files, which may also hold their `config.json` and tokenizer."""
        return Path(self.folder).expanduser() if self.folder else Path(self.val or "").expanduser().parent


def _as_token_files(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return dict(zip(("train", "val"), value, strict=False)) if len(value) <= 2 else {}
    return value if value is None or isinstance(value, dict | TokenFileSettings) else {"folder": value}


TokenFiles = Annotated[
    TokenFileSettings | None,
    BeforeValidator(_as_token_files, json_schema_input_type=TokenFileSettings | str | tuple[str, str] | None),
]


if TYPE_CHECKING:

    class _RoleSources(Settings):
        def __getattr__(self, role: str) -> tuple[Source, ...]: ...

else:
    # A field for each data role: `text`, `validation`, `chats` and so on.
    _RoleSources = create_model(
        "_RoleSources",
        __base__=Settings,
        **{name: (Sources, Field((), description=DATA_ROLES[name].description)) for name in SOURCE_KEYS},
    )


class SourceLists(_RoleSources):
    """Where the data comes from."""

    tokens: TokenFiles = None
    """Instead of `text`: a folder of uint16 token files, or the two as `{train: …, val: …}`."""
    chat_tokens: str | None = None
    """Instead of `chats`: a folder with `train.pt` and `val.pt`, lists of (token ids, loss mask)."""


class DataSettings(ChatSettings, TextSplitSettings, SourceLists):
    """The text and the chats."""

    shard_mb: PositiveFloat = 256.0
    """The size of the text that one cleaning or tokenising job takes."""
    clean: CleanSettings = CleanSettings()
    """Cleaning of the text."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.validation and self.tokens:
            raise BadKeyError("validation", "needs data.text: data.tokens has a validation file of its own")
        for role in map(DATA_ROLES.__getitem__, SOURCE_KEYS):
            sources = getattr(self, role.name)
            if sources and role.token_key and getattr(self, role.token_key):
                raise BadKeyError(role.token_key, f"replaces {role.key}; give only one of them")
            if not role.weighted and any(source.weight != 1 for source in sources):
                raise BadKeyError(role.name, "takes no weight: each record counts once")
        for role in TRAINED_CHAT_ROLES:
            if role.validation_key and getattr(self, role.validation_key) and not getattr(self, role.name):
                raise BadKeyError(role.validation_key, f"needs {role.key}")
        if self.chat_test and not self.teaches_answers:
            raise BadKeyError("chat_test", "needs data.chats")
        return self

    def unused(self) -> dict[str, str]:
        unused: dict[str, str] = {}
        if self.validation or not self.text:
            condition = "beside data.validation" if self.validation else "without data.text"
            unused |= dict.fromkeys(("validation_fraction", "max_validation_mb"), condition)
        if not self.text:
            unused["clean"] = "without data.text"
        given = [role for role in TRAINED_CHAT_ROLES if getattr(self, role.name)]
        if all(role.validation_key and getattr(self, role.validation_key) for role in given):
            condition = f"beside data.{given[0].validation_key}" if given else "without data.chats"
            unused |= dict.fromkeys(("chat_validation_fraction", "max_validation_chats"), condition)
        if not given:
            unused["chat_clean"] = "without data.chats"
        return unused

    @property
    def has_chats(self) -> bool:
        return bool(self.chats or self.chat_tokens)

    @property
    def teaches_answers(self) -> bool:
        """Whether the run trains on prompts and answers, so that the model needs a chat template."""
        return any(role.is_given(self) for role in TRAINED_CHAT_ROLES)

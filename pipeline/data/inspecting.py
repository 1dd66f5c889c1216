"""`snakelm inspect`: reads the start of a source as a run would, and says what it found."""

import importlib
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.data import Source
from pipeline.config.data_roles import CHAT_SCHEMAS, CHATS, DATA_ROLES, PREFERENCES, TASKS, TEXT, DataRole, Use
from pipeline.config.file_types import format_in, unsupported
from pipeline.config.setup import Setup
from pipeline.config.tokenizers import BytesSettings
from pipeline.data.documents import Document
from pipeline.data.ingest import Ingest
from pipeline.data.read_stats import ReadStats
from pipeline.data.reader import SourceReader
from pipeline.data.schemas.columns import STANDARD_COLUMNS
from pipeline.data.schemas.fields import normalize_key
from pipeline.data.schemas.problems import split_answer
from pipeline.data.sources.listing import Listing, list_files
from pipeline.errors import UserError
from pipeline.store.manifests import describe_dropped
from pipeline.tokenization.base import Corpus, Tokenizer, build_tokenizer, load_tokenizer
from pipeline.tokenization.chat import TokenizedChat, render_parts, render_prompt
from pipeline.tokenization.jinja import RefusedChatError

MAX_DOCUMENTS = 500
MAX_SECONDS = 0.5
SHOWN_CHARS = 400
TRAINED = "⟦{}⟧"


@dataclass(frozen=True)
class Sample:
    """The start of a source, read in one role."""

    role: DataRole
    listing: Listing
    documents: list[Document]
    counts: dict[str, Any]
    stats: ReadStats
    is_whole: bool


def in_config(name: str, setup: Setup | None) -> tuple[dict[str, Any], str | None]:
    """The settings of the source with this path and the name of its role, if the config has such a source."""
    if setup is None:
        return {"path": name}, None
    roles = [role for role in DATA_ROLES.values() if role.schema != "benchmark"]
    # A file that is both text and chats is shown as chats, which have more to get wrong.
    for role in sorted(roles, key=lambda role: role.schema not in CHAT_SCHEMAS):
        for source in role.sources(setup.config):
            origin = source.path or source.hub
            if origin and Path(origin).expanduser().absolute() == Path(name).absolute():
                return source.model_dump(exclude_defaults=True), role.name
    return {"path": name}, None


def _read_start(source: Source, role: DataRole, min_documents: int, *, include_reasoning: bool) -> Sample:
    if source.url and not format_in(source, source.label):
        raise UserError(unsupported(source.label))
    listing = list_files(source, "SOURCE", role.schema) if source.path and not source.url else Listing()
    documents = []
    is_whole = True
    with tempfile.TemporaryDirectory() as work:
        reader = SourceReader(source, role.schema, Path(work))
        ingest = Ingest(reader, include_reasoning=include_reasoning)
        deadline = None
        with closing(ingest.documents(listing.files, alone=False)) as found:
            for document in found:
                # The clock starts after the first document, which waits for the imports of its reader.
                deadline = deadline or time.monotonic() + MAX_SECONDS
                documents.append(document)
                is_enough = len(documents) >= MAX_DOCUMENTS or time.monotonic() > deadline
                if is_enough and len(documents) >= min_documents:
                    is_whole = False
                    break
    return Sample(role, listing, documents, ingest.counts(required=is_whole), reader.stats, is_whole)


def _read_as_records(read_as: Callable[[DataRole], Sample], text_error: UserError) -> Sample:
    """For a source that cannot be read as text: the first other role that fits it."""
    errors = {}
    for role in (PREFERENCES, CHATS, TASKS):
        try:
            found = read_as(role)
        except UserError as error:
            errors[role] = str(error)
            continue
        if "question" not in found.stats.schemas:  # Nearly any two columns pass for a benchmark question.
            return found
    if "columns: {" not in errors[CHATS] or errors[CHATS] == str(text_error):
        raise text_error
    raise UserError(f"as text: {text_error}\nas chats: {errors[CHATS]}") from None


def sample(source: Source, role: str | None, min_documents: int, *, include_reasoning: bool) -> Sample:
    """Reads the start of a source in the role of this name. Without a name, its columns decide the role."""

    def read_as(role: DataRole) -> Sample:
        return _read_start(source, role, min_documents, include_reasoning=include_reasoning)

    if role:
        return read_as(DATA_ROLES[role])
    try:
        as_text = read_as(TEXT)
    except UserError as error:
        return _read_as_records(read_as, error)
    unused = set(map(normalize_key, as_text.stats.unused))
    has_chats = bool(set(as_text.stats.schemas) - {"text"})
    has_chosen = has_chats or not unused.isdisjoint(STANDARD_COLUMNS["chosen"])
    if "chosen" in source.mapped or (has_chosen and not unused.isdisjoint(STANDARD_COLUMNS["rejected"])):
        return read_as(PREFERENCES)
    return read_as(CHATS) if has_chats else as_text


def chat_tokenizer(setup: Setup | None) -> Tokenizer:
    """A tokenizer with the run's chat template. All tokenizers that snakelm trains share one template."""
    start = setup and setup.start
    if start and start.importer:
        return importlib.import_module(start.importer).adopt_tokenizer(str(start.folder or start.name))
    if start and start.folder:
        return load_tokenizer(start.folder)
    return build_tokenizer(BytesSettings(), Corpus(0, lambda _: iter([])))


def _shortened(text: str) -> str:
    """The start and the end of the text, with control characters escaped so that the terminal doesn't obey them."""
    if len(text) > SHOWN_CHARS:
        text = f"{text[: SHOWN_CHARS * 3 // 4]} […] {text[-SHOWN_CHARS // 4 :]}"
    return "".join(
        ascii(one)[1:-1] if (one < " " and one not in "\n\t") or "\x7f" <= one <= "\x9f" else one for one in text
    )


def _show_sequence(tokenizer: Tokenizer, rendered: TokenizedChat) -> str:
    pieces = []
    for is_trained, run in itertools.groupby(range(len(rendered.tokens)), rendered.trained.__getitem__):
        text = _shortened(tokenizer.decode(rendered.tokens[list(run)]))
        pieces.append(TRAINED.format(text) if is_trained else text)
    return "".join(pieces).rstrip()


def _show_chat(tokenizer: Tokenizer, chat: Any, *, include_reasoning: bool) -> str:
    try:
        parts = render_parts(tokenizer, chat, include_reasoning=include_reasoning)
    except RefusedChatError as error:
        return f"Warning:  it is dropped: {_shortened(str(error))}"
    lost = tokenizer.template.left_out(chat, include_reasoning=include_reasoning) if tokenizer.template else set()
    warnings = "".join(f"Warning:  the model's chat template leaves out {name}\n" for name in sorted(lost))
    return warnings + "\n--- and, in a sequence of its own:\n".join(_show_sequence(tokenizer, part) for part in parts)


def _show_problem(tokenizer: Tokenizer, example: dict[str, Any], *, include_reasoning: bool) -> str:
    asked, expected = split_answer(example)
    try:
        prompt = tokenizer.decode(render_prompt(tokenizer, asked, include_reasoning=include_reasoning))
    except RefusedChatError as error:
        return f"Warning:  it is dropped: {_shortened(str(error))}"
    lines = [prompt + TRAINED.format("the model's own answer"), f"expected: {expected or '(none)'}"]
    lines += [f"or: {other}" for other in example.get("also_right", ())]
    return "\n".join(map(_shortened, [*lines, f"columns for a reward: {', '.join(example['record'])}"]))


def _show_task_item(item: dict[str, Any]) -> str:
    if "choices" in item:
        answers = [f"{'right' if at == item['answer'] else 'wrong'}: {text}" for at, text in enumerate(item["choices"])]
    else:
        answers = [f"right: {text}" for text in item["answers"]]
    return "\n".join(map(_shortened, filter(None, [item["question"], *answers])))


def _show_pair(tokenizer: Tokenizer, pair: dict[str, Any], *, include_reasoning: bool) -> str:
    chosen = _show_chat(tokenizer, pair, include_reasoning=include_reasoning)
    rejected = _show_chat(tokenizer, pair | {"messages": pair["rejected"]}, include_reasoning=include_reasoning)
    return f"chosen:\n{chosen}\nrejected:\n{rejected}"


_SHOW_BY_SCHEMA = {"chats": _show_chat, "preferences": _show_pair, "problems": _show_problem}


def _examples(found: Sample, count: int, setup: Setup | None, *, include_reasoning: bool) -> Iterator[str]:
    schema = found.role.schema
    tokenizer = chat_tokenizer(setup if schema in CHAT_SCHEMAS else None)
    for document in found.documents[:count]:
        yield f"\n--- {document.origin}"
        if schema in CHAT_SCHEMAS:
            yield _SHOW_BY_SCHEMA[schema](tokenizer, json.loads(document.text), include_reasoning=include_reasoning)
        elif schema == "task":
            yield _show_task_item(json.loads(document.text))
        else:
            yield TRAINED.format(_shortened(document.text))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count:,})" if len(counts) > 1 else name for name, count in counts.most_common())


def describe(
    found: Sample, source: Source, count: int, setup: Setup | None, *, include_reasoning: bool
) -> Iterator[str]:
    """The lines that `snakelm inspect` prints, with `count` examples."""
    stats = found.stats
    files = found.listing.files
    if files:
        names = ", ".join(itertools.islice(files, 3)) + (", …" if len(files) > 3 else "")
        yield f"Files:    {len(files):,}, {sum(path.stat().st_size for path in files.values()) / 1e6:,.2f} MB: {names}"
    if found.listing.skipped.counts:
        yield f"Skipped:  {found.listing.skipped}"
    formats = Counter(str(format_in(source, name)) for name in files)
    yield f"Format:   {_listed(stats.formats if found.is_whole or len(files) < 2 else formats)}"
    if stats.encodings.counts:
        yield f"Encoding: {_listed(stats.encodings.counts)}"
    elif not stats.formats.keys().isdisjoint(("text", "code", "json", "jsonl", "csv", "tsv")):
        yield "Encoding: ascii so far"
    yield f"Shape:    {_listed(stats.schemas) or 'plain text'}, as {found.role.name}"
    extent = "all" if found.is_whole else "the first"
    read = found.counts["records"]
    records = f"{extent} {read:,} records" if read != 1 else f"the {'only' if found.is_whole else 'first'} record"
    yield f"Read:     {records}{describe_dropped(found.counts['dropped'])}"
    yield from (f"Note:     {note}" for note in stats.notes())
    if not found.is_whole:
        for name in itertools.islice(files, stats.formats.total(), None):
            stats.note_file(name, format_in(source, name) or "")
    yield from (f"Warning:  {warning}" for warning in stats.warnings(found.role.schema))
    if count and found.role.schema != "task":
        yield f"\nWhat is {'trained' if found.role.use is Use.TRAINING else 'scored'} stands in {TRAINED.format(' ')}."
    yield from _examples(found, count, setup, include_reasoning=include_reasoning)

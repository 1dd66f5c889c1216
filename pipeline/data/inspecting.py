"""`snakelm inspect`: reads the start of a source as a run would, and says what it found."""

import importlib
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from pipeline.config.data import Source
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

MOST_DOCUMENTS = 500
SECONDS = 0.5
SHOWN_CHARS = 400
TRAINED = "⟦{}⟧"
ROLES = {"data.chats": "chats", "data.chat_validation": "chats", "data.preferences": "preferences"}
ROLES |= {"data.text": "text", "data.validation": "text", "eval.tasks": "task"}
ROLES |= {"data.problems": "problems", "data.problem_validation": "problems"}


@dataclass(frozen=True)
class Sample:
    role: str
    listing: Listing
    documents: list[Document]
    counts: dict[str, Any]
    stats: ReadStats
    is_whole: bool


def in_config(name: str, setup: Setup | None) -> tuple[dict[str, Any], str | None]:
    """The keys of the source of this name, and its role, where the config has it."""
    for key, role in ROLES.items():
        for source in attrgetter(key)(setup.config) if setup else ():
            origin = isinstance(source, Source) and (source.path or source.hub)
            if origin and Path(origin).expanduser().absolute() == Path(name).absolute():
                return source.model_dump(exclude_defaults=True), role
    return {"path": name}, None


def _sample(source: Source, role: str, least: int, *, include_reasoning: bool) -> Sample:
    if source.url and not format_in(source, source.label):
        raise UserError(unsupported(source.label))
    listing = list_files(source, "SOURCE", role) if source.path and not source.url else Listing()
    documents = []
    is_whole = True
    with tempfile.TemporaryDirectory() as work:
        reader = SourceReader(source, role, Path(work))
        ingest = Ingest(reader, include_reasoning=include_reasoning)
        end = None
        with closing(ingest.documents(listing.files, alone=False)) as found:
            for document in found:
                end = end or time.monotonic() + SECONDS  # The first one waits for its reader's imports.
                documents.append(document)
                if len(documents) >= least and (len(documents) >= MOST_DOCUMENTS or time.monotonic() > end):
                    is_whole = False
                    break
    return Sample(role, listing, documents, ingest.counts(required=is_whole), reader.stats, is_whole)


def sample(source: Source, role: str | None, least: int, *, include_reasoning: bool) -> Sample:
    """Without a role, in the one that its shape suggests."""

    def read_as(role: str) -> Sample:
        return _sample(source, role, least, include_reasoning=include_reasoning)

    if role:
        return read_as(role)
    try:
        as_text = read_as("text")
    except UserError as text_error:
        errors = {"text": str(text_error)}
        for other in ("preferences", "chats", "task"):
            try:
                found = read_as(other)
            except UserError as error:
                errors[other] = str(error)
            else:
                if "question" not in found.stats.schemas:  # Nearly any two columns pass for that.
                    return found
        if "columns: {" not in errors["chats"] or errors["chats"] == errors["text"]:
            raise
        raise UserError(f"as text: {errors['text']}\nas chats: {errors['chats']}") from None
    unused = set(map(normalize_key, as_text.stats.unused))
    has_chats = bool(set(as_text.stats.schemas) - {"text"})
    has_chosen = has_chats or not unused.isdisjoint(STANDARD_COLUMNS["chosen"])
    if "chosen" in source.mapped or (has_chosen and not unused.isdisjoint(STANDARD_COLUMNS["rejected"])):
        return read_as("preferences")
    return read_as("chats") if has_chats else as_text


def chat_tokenizer(setup: Setup | None) -> Tokenizer:
    """One that lays chats out as the run's does. All that have no template of their own do so alike."""
    start = setup and setup.start
    if start and start.importer:
        return importlib.import_module(start.importer).adopt_tokenizer(str(start.folder or start.name))
    if start and start.folder:
        return load_tokenizer(start.folder)
    return build_tokenizer(BytesSettings(), Corpus(0, lambda _: iter([])))


def _shortened(text: str) -> str:
    """A terminal would obey the control characters in a user's text."""
    if len(text) > SHOWN_CHARS:
        text = f"{text[: SHOWN_CHARS * 3 // 4]} […] {text[-SHOWN_CHARS // 4 :]}"
    return "".join(
        ascii(one)[1:-1] if (one < " " and one not in "\n\t") or "\x7f" <= one <= "\x9f" else one for one in text
    )


def _sequence(tokenizer: Tokenizer, rendered: TokenizedChat) -> str:
    pieces = []
    for is_trained, run in itertools.groupby(range(len(rendered.tokens)), rendered.trained.__getitem__):
        text = _shortened(tokenizer.decode(rendered.tokens[list(run)]))
        pieces.append(TRAINED.format(text) if is_trained else text)
    return "".join(pieces).rstrip()


def _marked(tokenizer: Tokenizer, chat: Any, *, include_reasoning: bool) -> str:
    try:
        parts = render_parts(tokenizer, chat, include_reasoning=include_reasoning)
    except RefusedChatError as error:
        return f"Warning:  it is dropped: {_shortened(str(error))}"
    lost = tokenizer.template.left_out(chat, include_reasoning=include_reasoning) if tokenizer.template else set()
    warnings = "".join(f"Warning:  the model's chat template leaves out {name}\n" for name in sorted(lost))
    return warnings + "\n--- and, in a sequence of its own:\n".join(_sequence(tokenizer, part) for part in parts)


def _problem(tokenizer: Tokenizer, example: dict[str, Any], *, include_reasoning: bool) -> str:
    asked, expected = split_answer(example)
    try:
        prompt = tokenizer.decode(render_prompt(tokenizer, asked, include_reasoning=include_reasoning))
    except RefusedChatError as error:
        return f"Warning:  it is dropped: {_shortened(str(error))}"
    lines = [prompt + TRAINED.format("the model's own answer"), f"expected: {expected or '(none)'}"]
    lines += [f"or: {other}" for other in example.get("also_right", ())]
    return "\n".join(map(_shortened, [*lines, f"columns for a reward: {', '.join(example['record'])}"]))


def _item(item: dict[str, Any]) -> str:
    if "choices" in item:
        answers = [f"{'right' if at == item['answer'] else 'wrong'}: {text}" for at, text in enumerate(item["choices"])]
    else:
        answers = [f"right: {text}" for text in item["answers"]]
    return "\n".join(map(_shortened, filter(None, [item["question"], *answers])))


def _examples(found: Sample, count: int, setup: Setup | None, *, include_reasoning: bool) -> Iterator[str]:
    tokenizer = chat_tokenizer(setup if found.role in ("chats", "preferences", "problems") else None)
    for document in found.documents[:count]:
        yield f"\n--- {document.origin}"
        if found.role == "text":
            yield TRAINED.format(_shortened(document.text))
            continue
        example = json.loads(document.text)
        if found.role == "task":
            yield _item(example)
        elif found.role == "chats":
            yield _marked(tokenizer, example, include_reasoning=include_reasoning)
        elif found.role == "problems":
            yield _problem(tokenizer, example, include_reasoning=include_reasoning)
        else:
            for side, key in (("chosen", "messages"), ("rejected", "rejected")):
                chat = example | {"messages": example[key]}
                yield f"{side}:\n{_marked(tokenizer, chat, include_reasoning=include_reasoning)}"


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count:,})" if len(counts) > 1 else name for name, count in counts.most_common())


def describe(
    found: Sample, source: Source, count: int, setup: Setup | None, *, include_reasoning: bool
) -> Iterator[str]:
    """The lines to print."""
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
    role = "benchmark" if found.role == "task" else found.role
    yield f"Shape:    {_listed(stats.schemas) or 'plain text'}, as {role}"
    extent = "all" if found.is_whole else "the first"
    read = found.counts["records"]
    records = f"{extent} {read:,} records" if read != 1 else f"the {'only' if found.is_whole else 'first'} record"
    yield f"Read:     {records}{describe_dropped(found.counts['dropped'])}"
    yield from (f"Note:     {note}" for note in stats.notes())
    if not found.is_whole:
        for name in itertools.islice(files, stats.formats.total(), None):
            stats.note_file(name, format_in(source, name) or "")
    yield from (f"Warning:  {warning}" for warning in stats.warnings(found.role))
    if count and found.role != "task":
        yield f"\nWhat is trained stands in {TRAINED.format(' ')}."
    yield from _examples(found, count, setup, include_reasoning=include_reasoning)

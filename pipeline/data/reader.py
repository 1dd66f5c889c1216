"""Opens a source of any kind, and reads each of its files with the parser for that file's format."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO, Any

from pipeline.config.data import Source
from pipeline.config.file_types import DOCUMENTS, format_in
from pipeline.data.formats.compression import decompressed, from_chunks
from pipeline.data.formats.conversion import Conversion
from pipeline.data.formats.delimited import read_delimited
from pipeline.data.formats.json_records import read_json
from pipeline.data.formats.parquet import read_parquet
from pipeline.data.formats.plain_text import read_text
from pipeline.data.formats.tables import ExpectedColumns
from pipeline.data.formats.text_encoding import read_lines, without_code_fence
from pipeline.data.read_stats import ReadStats
from pipeline.data.records import TEXT_SCHEMAS, Record, RecordStream
from pipeline.data.schemas import detection
from pipeline.data.schemas.columns import KNOWN_COLUMNS, STANDARD_COLUMNS
from pipeline.data.schemas.fields import normalize_key
from pipeline.data.sources import synthetic
from pipeline.data.sources.archives import reporting_damage
from pipeline.data.sources.files import File, with_random_access, without_archives
from pipeline.data.sources.hub_listing import HubListing
from pipeline.errors import MalformedError, UserError

MAX_DOCUMENT_BYTES = 512 * 2**20
# How far reading may run ahead: the files for each converter process, and the bytes of all of them.
FILES_AHEAD = 8
BYTES_AHEAD = 128 * 2**20


def _opened(path: Path) -> IO[bytes]:
    return path.open("rb")


class SourceReader:
    def __init__(
        self,
        source: Source,
        target_schema: str,
        work: Path,
        threads: int = 1,
        cache: Path | None = None,
        fetched: Sequence[Path] = (),
    ) -> None:
        """`target_schema` is the schema of the source's data role, such as `chats`.

        `work` is a scratch folder, and `cache` keeps the texts of converted documents.

        For a Hub data set, `fetched` has the folder of its listing, followed by the folders of its downloaded shards.
        """
        self.source = source
        self.target_schema = target_schema
        self.stats = ReadStats()
        self.remote: dict[str, Any] = {}
        """What identifies remote data: its revision or its checksum."""
        self.conversion = Conversion(threads, cache)
        requested = {normalize_key(column) for columns in source.mapped.values() for column in columns}
        self._expected = ExpectedColumns(self._is_header, KNOWN_COLUMNS, STANDARD_COLUMNS["text"], requested)
        self._work = work
        self._fetched = fetched
        self._ahead = FILES_AHEAD * threads if threads > 1 else 0

    def _is_header(self, cells: list[str]) -> bool:
        requested = self._expected.requested
        named = {*requested, *(column.partition(".")[0] for column in requested)}
        if named and named.isdisjoint(map(normalize_key, cells)):
            return False
        return detection.fits(dict.fromkeys(cells, ""), self.target_schema, self.source.mapped)

    def _records(self, file: File) -> Iterator[Record]:
        with reporting_damage(file.display_name):
            if file.format == "parquet":
                with with_random_access(file) as stream:
                    yield from read_parquet(stream, file.display_name)
                return
            with file.open() as stream:
                on_encoding = partial(self.stats.encodings.add, name=file.name)
                lines = read_lines(
                    decompressed(stream.read, file.display_name), file.display_name, self.source.encoding, on_encoding
                )
                yield from self._parse(lines, file)

    def _parse(self, lines: Iterator[str], file: File) -> Iterator[Record]:
        if file.format in ("text", "code"):
            return read_text(lines, self.source.separator if file.format == "text" else None)
        lines = without_code_fence(lines)
        if file.format in ("json", "jsonl"):
            holds_records = partial(
                detection.wraps_records, target_schema=self.target_schema, mapped=self.source.mapped
            )
            return read_json(
                lines,
                file.display_name,
                holds_records,
                self.stats.add_key_outside_records,
                expect_lines=file.format == "jsonl",
            )
        delimiters = "\t,;|" if file.format == "tsv" else ",;\t|"
        return read_delimited(lines, file.display_name, delimiters=delimiters, expected=self._expected)

    def _converted(self, file: File) -> tuple[RecordStream, int]:
        """Starts converting a document to text. Returns its record stream and the size of the file."""
        with reporting_damage(file.display_name), file.open() as stream:
            data = decompressed(stream.read, file.display_name).read(MAX_DOCUMENT_BYTES + 1)
        text: Callable[[], Any] = partial(MalformedError, f"exceeds the limit of {MAX_DOCUMENT_BYTES // 2**20} MiB")
        if len(data) <= MAX_DOCUMENT_BYTES:
            text = self.conversion.start(file.format, data, self.source.encoding, file.display_name)
        records = (Record("", wait()) for wait in [text])
        return RecordStream(file.name, file.display_name, records, file.format, is_plain_text=True), len(data)

    def _sheets(self, file: File) -> Iterator[RecordStream]:
        from pipeline.data.formats.sheets import WorkbookReader

        as_text = self.target_schema in TEXT_SCHEMAS and not self.source.mapped
        workbook = WorkbookReader(self._expected, self.stats.skipped, as_text=as_text)
        with with_random_access(file) as stream:
            yield from workbook.read(stream, file.name, file.display_name)

    def _streams_of(self, file: File) -> Iterable[RecordStream]:
        if file.format == "xlsx":
            return self._sheets(file)
        return [
            RecordStream(
                file.name, file.display_name, self._records(file), file.format, file.format in ("text", "code")
            )
        ]

    def _in_order(self, files: Iterable[File]) -> Iterator[RecordStream]:
        """Yields the files' record streams in order, while the documents ahead are converted in the background."""
        waiting: deque[tuple[Iterable[RecordStream], int]] = deque()
        for file in files:
            if file.format in DOCUMENTS:
                converted, size = self._converted(file)
                waiting.append(([converted], size))
            else:
                waiting.append((self._streams_of(file), BYTES_AHEAD if file.is_one_pass else 0))
            while len(waiting) > self._ahead or sum(size for _, size in waiting) >= BYTES_AHEAD:
                yield from waiting.popleft()[0]
        for streams, _ in waiting:
            yield from streams

    def _download(self) -> IO[bytes]:
        from pipeline.data.sources.urls import download

        source = self.source

        def chunks() -> Iterator[bytes]:
            is_page = format_in(source, source.label) == "html"
            self.remote["sha256"] = yield from download(source.url or "", source.label, is_page=is_page)

        def checked() -> Iterator[bytes]:
            with tempfile.TemporaryFile(dir=self._work) as copy:  # Nothing is parsed before all has been checked.
                copy.writelines(chunks())
                if (found := self.remote["sha256"]) != (source.sha256 or "").lower():
                    raise UserError(f"{source.label}: has sha256 {found}, but the config gives {source.sha256}")
                copy.seek(0)
                yield from iter(partial(copy.read, 2**20), b"")

        return from_chunks(checked() if source.sha256 else chunks())

    def _hub_records(self) -> Iterator[Record]:
        from pipeline.data.sources.hub import read_folder, read_hub
        from pipeline.data.sources.hub_lookup import list_hub

        if (folder := Path(self.source.hub or "").expanduser()).is_dir():
            return read_folder(self.source, folder, self._work)
        listing = HubListing.read(self._fetched[0]) if self._fetched else list_hub(self.source)
        self.remote["revision"] = listing.commit
        return read_hub(self.source, listing, self._fetched[1:], self._work / listing.commit)

    def _files(self, paths: Mapping[str, Path]) -> Iterator[File]:
        source = self.source
        if source.url:
            kind = format_in(source, source.label) or ""
            yield File(source.label.rpartition("/")[2], source.label, kind, self._download, is_one_pass=True)
        for name, path in paths.items():
            yield File(name, str(path), format_in(source, name) or "", partial(_opened, path))

    def streams(self, paths: Mapping[str, Path]) -> Iterator[RecordStream]:
        """Yields the records of each file. `paths` are the files of a local source, by their names."""
        source = self.source
        if source.synthetic:
            records = synthetic.generate(source.synthetic, source.max_documents)
            yield RecordStream(source.label, source.label, records, "synthetic")
        elif source.hub:
            yield RecordStream(source.split, source.label, self._hub_records(), "hub")
        else:
            unpack = partial(
                without_archives, source=source, target_schema=self.target_schema, skipped=self.stats.skipped
            )
            with closing(self.conversion):
                yield from self._in_order(file for outer in self._files(paths) for file in unpack(outer))

"""Extracts the text of a PDF, a Word file, an e-book or a web page."""

import io
import posixpath
import re
import statistics
import zipfile
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from pipeline.data.formats import markup
from pipeline.data.formats.compression import decompressed
from pipeline.data.formats.text_encoding import OLD_OFFICE, read_lines
from pipeline.data.records import MAX_EXPANSION, SkippedError, max_decompressed_bytes
from pipeline.errors import MalformedError

LIBRARIES = ("pypdfium2", "mammoth", "lxml", "chardet")
LOCKED = "with a password"
# What pdfium puts for a hyphen that only breaks a word.
_BROKEN_WORD = re.compile(r"[\x02\ufffe\xad]\s*")
_SENTENCE_END = re.compile(r"""[.!?:。！？।]["'”’)»]*$""")
_LIST_ITEM = re.compile(r"[•▪●◦\uf0b7]|\d{1,2}[.)] ")
_SCRIPT_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef]")


def opened_zip(file: Any) -> zipfile.ZipFile:
    """Opens a DOCX, EPUB or XLSX file, which is a ZIP file inside, and refuses a decompression bomb."""
    if file.read(len(OLD_OFFICE)) == OLD_OFFICE:  # Office keeps an encrypted file in its old container.
        raise SkippedError(f"{LOCKED}, or in Office's old format")
    size = file.seek(0, io.SEEK_END)
    archive = zipfile.ZipFile(file)
    if sum(member.file_size for member in archive.infolist()) > max_decompressed_bytes(size):
        raise MalformedError(f"unpacks to over {MAX_EXPANSION} times its size")
    return archive


def _join_into_paragraphs(pages: list[list[str]]) -> str:
    """Joins a PDF's lines into paragraphs. A line well short of the usual width ends its paragraph."""
    pieces: list[str] = []
    separator = ""
    for lines in pages:
        width = statistics.median_high(map(len, lines))
        for line in lines:
            if pieces and _LIST_ITEM.match(line) and separator == " ":
                separator = "\n"
            pieces += [separator, line]
            if len(line) < (0.9 if _SENTENCE_END.search(line) else 0.6) * width:
                separator = "\n\n"
            else:
                separator = "" if _SCRIPT_WITHOUT_SPACES.match(line[-1]) or re.search(r"\w-$", line) else " "
    return _BROKEN_WORD.sub("", "".join(pieces))


def _page_lines(page: Any) -> list[str]:
    """The lines of a page, without a page number above or below them."""
    text = re.sub(r"([\x02\ufffe])(?=\S)", "\\1\n", page.get_textpage().get_text_bounded())
    lines = [line.strip() for line in text.replace("\0", "").splitlines() if line.strip()]
    return [line for at, line in enumerate(lines) if not (at in (0, len(lines) - 1) and re.fullmatch(r"\d{1,4}", line))]


def from_pdf(data: bytes, encoding: str | None) -> str:
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(data) as document:
            pages = [lines for page in document if (lines := _page_lines(page))]
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise SkippedError(LOCKED) from None
        raise
    if not pages:
        raise SkippedError("with only pictures, which need OCR")
    return _join_into_paragraphs(pages)


def from_docx(data: bytes, encoding: str | None) -> str:
    import mammoth

    opened_zip(io.BytesIO(data))
    without_pictures = mammoth.images.img_element(lambda _: {})
    html = mammoth.convert_to_html(io.BytesIO(data), convert_image=without_pictures, include_embedded_style_map=False)
    return markup.document_text(re.sub(r'<a href="#(foot|end)note-ref-\d+">↑</a>', "", html.value))


def _decoded(data: bytes, encoding: str | None) -> str:
    return "".join(read_lines(decompressed(io.BytesIO(data).read, "it"), "it", encoding))


def from_epub(data: bytes, encoding: str | None) -> str:
    from lxml import etree

    archive = opened_zip(io.BytesIO(data))

    def xml(name: str) -> Any:
        return etree.fromstring(archive.read(name), etree.XMLParser(resolve_entities=False))

    path = xml("META-INF/container.xml").find(".//{*}rootfile").get("full-path")
    package = xml(path)
    items = {item.get("id"): item for item in package.iterfind(".//{*}item")}
    spine = [items[entry.get("idref")] for entry in package.iterfind(".//{*}itemref")]
    names = [posixpath.normpath(posixpath.join(path, "..", unquote(item.get("href")))) for item in spine]
    if "META-INF/encryption.xml" in archive.namelist():
        references = xml("META-INF/encryption.xml").iterfind(".//{*}CipherReference")
        if {unquote(reference.get("URI")) for reference in references} & set(names):
            raise SkippedError("with copy protection")
    return "\n\n".join(filter(None, (markup.document_text(_decoded(archive.read(name), None)) for name in names)))


def from_html(data: bytes, encoding: str | None) -> str:
    return markup.page_text(_decoded(data, encoding))


CONVERTERS: dict[str, Callable[[bytes, str | None], str]] = {
    "pdf": from_pdf,
    "docx": from_docx,
    "epub": from_epub,
    "html": from_html,
}

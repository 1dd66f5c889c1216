"""Time and memory of reading a folder of mixed documents, against one of a tenth as many, and after one file is added.

python -m benchmarks.documents [--files 2000] [--cores 2]
"""

import argparse
import io
import json
import tempfile
import textwrap
import zipfile
from collections.abc import Callable
from html import escape
from pathlib import Path

from benchmarks.running import command, measure
from pipeline.data.sources.synthetic import generate

STORIES_PER_FILE = 40


def zipped(members: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def pdf(pages: list[list[str]]) -> bytes:
    """Of lines in ASCII without brackets. Readers rebuild the table of offsets that it lacks."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    objects.append("<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>")
    for lines in pages:
        content = f"BT /F 10 Tf 14 TL 50 800 Td {' '.join(f'({line}) Tj T*' for line in lines)} ET"
        page = f"/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page{page}>>", f"<</Length {len(content)}>>\nstream\n{content}\nendstream"]
    body = "".join(f"{number} 0 obj\n{one}\nendobj\n" for number, one in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


def docx(paragraphs: list[str]) -> bytes:
    body = "".join(f"<w:p><w:r><w:t>{escape(text)}</w:t></w:r></w:p>" for text in paragraphs)
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    return zipped({"word/document.xml": f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'.encode()})


def html(paragraphs: list[str]) -> bytes:
    body = "".join(f"<p>{escape(text)}</p>" for text in paragraphs)
    return f"<html><head><title/></head><body><nav>Home</nav>{body}</body></html>".encode()


def epub(chapters: list[str]) -> bytes:
    numbers = range(len(chapters))
    items = "".join(f'<item id="c{number}" href="text/{number}.xhtml"/>' for number in reversed(numbers))
    spine = "".join(f'<itemref idref="c{number}"/>' for number in numbers)
    members = {f"book/text/{number}.xhtml": html([text]) for number, text in enumerate(chapters)}
    members["book/book.opf"] = f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>".encode()
    return zipped(members | {"META-INF/container.xml": b'<container><rootfile full-path="book/book.opf"/></container>'})


def _typeset(paragraphs: list[str]) -> bytes:
    lines = [line for text in paragraphs for line in textwrap.wrap(text, 90)]
    return pdf([lines[start : start + 50] for start in range(0, len(lines), 50)])


WRITERS: dict[str, Callable[[list[str]], bytes]] = {"pdf": _typeset, "docx": docx, "html": html, "epub": epub}
WRITERS["txt"] = lambda paragraphs: "\n\n".join(paragraphs).encode()


def _read(folder: Path, cores: int) -> str:
    """The figures are of the job that reads, as it recorded them, and of all processes."""
    config = {"data": {"text": "corpus", "clean": {"near_duplicates": False, "decontaminate": False}}}
    _, peak, output = measure(command(folder, config, "results/data/manifest.json", cores))
    newest = max(folder.glob("results/.store/ingest/*/usage.json"), key=lambda path: path.stat().st_mtime)
    usage = json.loads(newest.read_text())
    said = next(line for line in output.splitlines() if "converted" in line).partition("corpus: ")[2]
    return f"{usage['seconds']:.1f} s, {usage['peak_memory_bytes'] / 1e6:.0f} MB ({peak / 1e6:.0f} MB in all): {said}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args()
    for count in (options.files // 10, options.files):
        with tempfile.TemporaryDirectory() as work:
            corpus = Path(work) / "corpus"
            corpus.mkdir()
            stories = generate("stories", count * STORIES_PER_FILE)
            for number in range(count):
                suffix = list(WRITERS)[number % len(WRITERS)]
                paragraphs = [next(stories).value["text"] for _ in range(STORIES_PER_FILE)]
                (corpus / f"{number:05}.{suffix}").write_bytes(WRITERS[suffix](paragraphs))
            print(f"{count:,} files: {_read(Path(work), options.cores)}")
            (corpus / "added.docx").write_bytes(docx(["One more."]))
            print(f"  and one more: {_read(Path(work), options.cores)}")


if __name__ == "__main__":
    main()

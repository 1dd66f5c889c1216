"""Tells a file's format from its name. Planning and the readers share this."""

from pathlib import PurePosixPath

from pipeline.config.data import Format, Source

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".markdown": "text",
    ".rst": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".pdf": "pdf",
    ".docx": "docx",
    ".epub": "epub",
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
    ".zip": "zip",
    ".tar": "tar",
    ".tgz": "tar",
}
CODE = (
    "asm bash bat c cc cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f90 fs go gradle groovy h hh hpp hs java "
    "jl js jsx kt kts lean lisp lua m mjs ml mm nim php pl pm proto ps1 py pyi pyx r rb rs scala scm scss sh smk sol "
    "sql svelte swift tex ts tsx v vhd vue zig zsh"
)
DOCUMENTS = ("pdf", "docx", "epub", "html")
"""The formats whose text a converter has to extract."""
PLAIN = ("text", "code", *DOCUMENTS)
"""The formats that hold plain text, and no records."""
ARCHIVES = ("zip", "tar")
_CODE_SUFFIXES = {f".{suffix}" for suffix in CODE.split()}


def format_of(name: str) -> Format | None:
    path = PurePosixPath(name.lower())
    suffix = path.with_suffix("").suffix if path.suffix in COMPRESSIONS else path.suffix
    return "code" if suffix in _CODE_SUFFIXES else FORMATS.get(suffix)


def format_in(source: Source, name: str) -> Format | None:
    """The format of one of a source's files. For an archive, the source's `format` applies to the files inside."""
    named = format_of(name)
    return named if named in ARCHIVES else source.format or named


def unsupported(name: str) -> str:
    return (
        f"{name}: cannot tell the format from its name. Use one of {' '.join(FORMATS)} or that of a programming "
        "language, or set the source's 'format'."
    )

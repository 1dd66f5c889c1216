"""Which file names are which format. Planning and the readers share this."""

from pathlib import PurePosixPath

from pipeline.config.data import Format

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
}


def format_of(name: str) -> Format | None:
    path = PurePosixPath(name.lower())
    return FORMATS.get(path.with_suffix("").suffix if path.suffix in COMPRESSIONS else path.suffix)


def unsupported(name: str) -> str:
    return (
        f"{name}: cannot tell the format from its name. Use one of {' '.join(FORMATS)}, or set the source's 'format'."
    )

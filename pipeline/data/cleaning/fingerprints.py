"""Each document's hash, length and MinHash signature, in flat files that deduplication memory-maps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from rensa import RMinHash

from pipeline.data.cleaning.ngrams import Words
from pipeline.data.documents import Document

SHINGLE_WORDS = 5
PERMUTATIONS = 128
FACTS = np.dtype([("hash", "<u8"), ("bytes", "<u4"), ("chars", "<u4")])


def map_file(path: Path, dtype: Any) -> NDArray[Any]:
    """`np.memmap`, which by itself cannot map an empty file."""
    return np.memmap(path, dtype=dtype, mode="r") if path.stat().st_size else np.empty(0, dtype=dtype)


def _signatures(texts: list[str], hashes: NDArray[np.uint64]) -> NDArray[np.uint16]:
    """MinHash signatures, cut to 16 bits a value. A text without words is similar only to its exact copies."""
    shingles, owners = Words(texts).ngrams(SHINGLE_WORDS, short_texts=True)
    offsets = np.searchsorted(owners, np.arange(len(texts) + 1))
    wordless = np.flatnonzero(np.diff(offsets) == 0)
    shingles = np.insert(shingles, offsets[wordless], hashes[wordless])
    offsets += np.searchsorted(wordless, np.arange(len(texts) + 1))
    rows = RMinHash.digest_matrix_from_flat_token_hashes(shingles, offsets.astype(np.uint64), PERMUTATIONS, 0).to_rows()
    return np.array(rows, dtype=np.uint32).astype("<u2")


@dataclass(frozen=True)
class Fingerprints:
    folder: Path

    @classmethod
    def write(
        cls, folder: Path, batches: Iterable[list[Document]], *, minhash: bool, prose: Callable[[str], str] = str
    ) -> "Fingerprints":
        """`prose` gives the text by which similarity and length are judged."""
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "facts.bin").open("wb") as facts_file, (folder / "signatures.bin").open("wb") as signature_file:
            for batch in batches:
                texts = [prose(document.text) for document in batch]
                rows = [
                    (xxhash.xxh3_64_intdigest(d.text.encode()), d.size, len(text))
                    for d, text in zip(batch, texts, strict=True)
                ]
                facts = np.array(rows, dtype=FACTS)
                facts_file.write(facts.tobytes())
                if minhash:
                    signature_file.write(_signatures(texts, facts["hash"]).tobytes())
        return cls(folder)

    def __len__(self) -> int:
        return (self.folder / "facts.bin").stat().st_size // FACTS.itemsize

    def facts(self) -> NDArray[Any]:
        return map_file(self.folder / "facts.bin", FACTS)

    def signatures(self) -> NDArray[np.uint16]:
        return map_file(self.folder / "signatures.bin", "<u2").reshape(-1, PERMUTATIONS)

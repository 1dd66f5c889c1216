"""Chooses the validation documents, and writes the verdicts of all shards."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.config.data import DuplicateSettings, TextSplitSettings
from pipeline.data.cleaning.fingerprints import Fingerprints
from pipeline.data.cleaning.verdicts import Verdict, deduplicate, dropped
from pipeline.data.documents import Document, Shard, read_batches, read_documents, write_documents
from pipeline.data.seeding import mix, stream_seed
from pipeline.errors import UserError

log = logging.getLogger(__name__)

MAX_LISTED = 20


def hold_out(shards: Sequence[Fingerprints], verdicts: Sequence[NDArray[np.uint8]], data: TextSplitSettings) -> None:
    """Mark the documents with the lowest seeded hashes, until they fill the budget in bytes."""
    salt = stream_seed(data.seed, "validation")
    total = sum(
        int(shard.facts()["bytes"][own == Verdict.TRAIN].sum()) for shard, own in zip(shards, verdicts, strict=True)
    )
    budget = min(total * data.validation_fraction, data.max_validation_mb * 1e6)
    ranks = np.empty(0, dtype=np.uint64)
    sizes = np.empty(0, dtype=np.int64)
    for shard, own in zip(shards, verdicts, strict=True):
        facts = shard.facts()[own == Verdict.TRAIN]
        ranks = np.append(ranks, mix(facts["hash"], salt))
        sizes = np.append(sizes, facts["bytes"])
        order = np.argsort(ranks, kind="stable")
        order = order[: max(1, int(np.searchsorted(np.cumsum(sizes[order]), budget, side="right")))]
        ranks = ranks[order]
        sizes = sizes[order]
    for shard, own in zip(shards, verdicts, strict=True):
        own[(own == Verdict.TRAIN) & np.isin(mix(shard.facts()["hash"], salt), ranks)] = Verdict.VALIDATION


def split(
    shards: Sequence[tuple[Path, Shard]],
    fingerprints: Sequence[Fingerprints],
    named: Sequence[Path],
    data: TextSplitSettings,
    rules: DuplicateSettings,
    out: Path,
    work: Path,
    *,
    ranked: bool = False,
) -> dict[str, Any]:
    """Deduplicates the shards, and writes `val.parquet` and each shard's verdicts to `out`.

    `named` are the files of `data.validation`. If there are any, nothing is split off.
    """
    batches = itertools.chain.from_iterable(map(read_batches, named))
    protected = Fingerprints.write(work / "named", batches, minhash=rules.near_duplicates)
    verdicts = deduplicate(fingerprints, [protected], rules, work, ranked=ranked)
    if not any((own == Verdict.TRAIN).any() for own in verdicts):
        why = ", ".join(f"{count} {reason}" for reason, count in dropped(np.concatenate(verdicts)).items())
        hint = " Is data.validation the same text as data.text?" if named else ""
        raise UserError(f"data.text: cleaning leaves no document ({why}). See the keys under data.clean.{hint}")
    if not named:
        hold_out(fingerprints, verdicts, data)
    if not any((own == Verdict.TRAIN).any() for own in verdicts):
        raise UserError(
            "data.text: has only one distinct document, so no validation data is left. Add text, or name "
            "data.validation."
        )
    for number, own in enumerate(verdicts):
        np.save(out / f"verdicts-{number:05d}.npy", own)

    def validation() -> Iterator[Document]:
        yield from itertools.chain.from_iterable(map(read_documents, named))
        for (path, shard), own in zip(shards, verdicts, strict=True):
            if (own == Verdict.VALIDATION).any():
                chosen = itertools.compress(read_documents(path, shard), own == Verdict.VALIDATION)
                yield from (document._replace(ends=True) for document in chosen)

    count, size = write_documents(out / "val.parquet", validation())
    if not named and count <= MAX_LISTED:  # Each may be a whole file that the user expects to be trained on.
        origins = ", ".join(dict.fromkeys(document.origin for document in read_documents(out / "val.parquet")))
        log.info(f"held out for validation, and so not trained on: {origins}. data.validation names other text.")
    return {"validation_documents": count, "validation_bytes": size}

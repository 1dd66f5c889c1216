"""Keeps held-out examples out of the pretraining text: chooses what to cut from one shard, and cuts it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.data.cleaning.passages import PassageFinder
from pipeline.data.documents import Document, Shard, neighbours, read_batches

SHORT_DOCUMENT_CHARS = 2000
"""A document of at most this length is dropped whole. The rest of it probably belongs to the example too."""

Cuts = dict[int, list[tuple[int, int]]]
"""By a document's index in its shard, the ranges of characters to remove, in order."""
_Numbered = tuple[int, Document]


def _joined_pieces(documents: Sequence[_Numbered]) -> Iterator[Sequence[_Numbered]]:
    """Groups the consecutive pieces of each long document, since an example may span two of them."""
    start = 0
    for end, (_, document) in enumerate(documents, 1):
        if document.ends or end == len(documents):
            yield documents[start:end]
            start = end


def _overlapping_batches(path: Path, shard: Shard) -> Iterator[list[_Numbered]]:
    """Each batch repeats the last piece before it. The pieces of the neighbouring shards have the index -1."""
    before, after = neighbours(path, shard)
    carried = [(-1, before)] if before and not before.ends else []
    count = 0
    for batch in read_batches(path, shard):
        yield [*carried, *enumerate(batch, count)]
        count += len(batch)
        carried = [] if batch[-1].ends else [(count - 1, batch[-1])]
    if carried and after:
        yield [*carried, (-1, after)]


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def find_cuts(path: Path, shard: Shard, finder: PassageFinder) -> Cuts:
    cuts: Cuts = defaultdict(list)
    for batch in _overlapping_batches(path, shard):
        groups = list(_joined_pieces(batch))
        texts = ["".join(piece.text for _, piece in pieces) for pieces in groups]
        for passage in finder.find(texts):
            pieces = groups[passage.document]
            size = len(texts[passage.document])
            is_dropped = len(pieces) == 1 and (size <= SHORT_DOCUMENT_CHARS or passage.end - passage.start > size / 2)
            start, end = (0, size) if is_dropped else (passage.start, passage.end)
            offsets = itertools.accumulate((len(piece.text) for _, piece in pieces), initial=0)
            for (index, piece), offset in zip(pieces, offsets, strict=False):
                own = (max(0, start - offset), min(len(piece.text), end - offset))
                if index >= 0 and own[0] < own[1]:
                    cuts[index].append(own)
    return {index: _merged(cuts[index]) for index in sorted(cuts)}


def without(document: Document, ranges: Sequence[tuple[int, int]]) -> Document:
    """The document less these ranges of characters."""
    edges = [0, *itertools.chain.from_iterable(ranges), len(document.text)]
    text = "".join(document.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return document._replace(text=text, size=len(text.encode()))

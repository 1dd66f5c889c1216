"""`snakelm predict`: copies a file's rows to another, each with its prediction and confidence.

The rows wait in a temporary file, so memory doesn't grow with them. And a file that cannot be read or written is
refused before the model has answered anything.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from rich.progress import track

from pipeline.config.data import Source
from pipeline.data.prompt_rows import PromptRows
from pipeline.data.records import JsonNumber
from pipeline.data.row_writing import WRITERS, check_fits
from pipeline.data.schemas.fields import as_written
from pipeline.engine.terminal import CONSOLE
from pipeline.errors import UserError
from pipeline.generation.prediction import predict
from pipeline.models.folders import SavedModel
from pipeline.store.atomic import replacing

_DECODER = json.JSONDecoder(parse_float=JsonNumber)


class _Spool:
    """Values in a temporary file. Their numbers keep their spelling."""

    def __init__(self, path: Path, values: Iterable[Any]) -> None:
        self._path = path
        self.count = 0
        with path.open("w", encoding="utf-8", errors="surrogatepass", newline="\n") as file:
            for value in values:
                file.write(as_written(value) + "\n")
                self.count += 1

    def __iter__(self) -> Iterator[Any]:
        with self._path.open(encoding="utf-8", errors="surrogatepass", newline="\n") as file:
            yield from map(_DECODER.decode, file)


@dataclass
class Outcome:
    rows: int
    unanswered: int
    renamed: dict[str, str]
    """The new columns that got another name, because the file has one of their own."""
    skipped: str
    """The hidden sheets and columns that were left out, if any."""


def check_output(path: Path, inputs: Iterable[Path], *, overwrite: bool) -> None:
    if path.suffix.lower() not in WRITERS:
        raise UserError(f"--output: {path} must end in {', '.join(WRITERS)}")
    if path.is_dir():
        raise UserError(f"--output: {path} is a folder")
    if path.exists() and any(map(path.samefile, inputs)):
        raise UserError(f"--output: {path} is the input. Choose another name.")
    if path.exists() and not overwrite:
        raise UserError(f"--output: {path} exists. Choose another name, or add --overwrite.")


def _free_name(name: str, taken: Iterable[str]) -> str:
    lower = {column.lower() for column in taken}
    return next(one for number in count(1) if (one := f"{name}_{number}" if number > 1 else name) not in lower)


def predict_file(saved: SavedModel, source: Source, files: Mapping[str, Path], output: Path) -> Outcome:
    columns: dict[str, None] = {}
    added: Counter[str] = Counter({"prediction": 0, "confidence": 0})

    def checked(rows: PromptRows) -> Iterator[list[Any]]:
        for number, (cells, chat) in enumerate(rows, 1):
            check_fits(output, number, cells)
            columns.update(dict.fromkeys(cells))
            yield [cells, chat]

    def counted(predictions: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        for prediction in predictions:
            added.update(prediction.keys())
            yield prediction

    with replacing(output) as scratch, tempfile.TemporaryDirectory(dir=output.parent, prefix=".predict-") as work:
        reader = PromptRows(source, files, saved.answers.columns, Path(work))
        rows = _Spool(Path(work, "rows"), checked(reader))
        if not rows.count:
            raise UserError(f"{source.label}: has no rows" + (f" ({reader.skipped})" if reader.skipped.counts else ""))
        answers = counted(predict(saved, (chat for _, chat in rows)))
        shown = track(
            answers, "Predicting", rows.count, console=CONSOLE, transient=True, disable=not CONSOLE.is_terminal
        )
        predictions = _Spool(Path(work, "predictions"), shown)
        names = {name: _free_name(name, columns) for name in added}
        joined = (
            cells | {names[name]: value for name, value in prediction.items()}
            for (cells, _), prediction in zip(rows, predictions, strict=True)
        )
        WRITERS[output.suffix.lower()](scratch, [*columns, *names.values()], joined)
    renamed = {name: new for name, new in names.items() if new != name}
    return Outcome(rows.count, added["error"], renamed, str(reader.skipped))

"""The commit and the files of a Hub data set, which all the jobs that read it share."""

import dataclasses
from pathlib import Path
from typing import Any

from pipeline.store.atomic import read_json, write_json


@dataclasses.dataclass(frozen=True)
class HubListing:
    commit: str
    files: list[str] = dataclasses.field(default_factory=list)
    """The data files in the order of their rows. It is empty if the split can only be read as a whole."""
    builder: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the data set's card sets for the builder, such as a delimiter."""
    features: dict[str, Any] | None = None
    """The types of the columns, which all files share."""

    @property
    def shards(self) -> range:
        """The indices of the shards. A shard is one file, or the whole split if no files are listed."""
        return range(max(1, len(self.files)))

    def write(self, folder: Path) -> None:
        write_json(folder / "listing.json", dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "HubListing":
        return cls(**read_json(folder / "listing.json"))


def shard_file(folder: Path, shard: int) -> Path:
    return folder / f"rows-{shard:05d}.arrows"

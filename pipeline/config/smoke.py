"""Settings under `smoke:`."""

from typing import Any, Literal

from pydantic import PositiveInt

from pipeline.config.base import Settings

KEYED = False

LAPTOP_ROWS = 1
LAPTOP_DOCUMENTS = 1000


class SmokeSettings(Settings):
    """The target `smoke`, which takes two steps of each stage. `smoke: cpu` is short for `{device: cpu}`."""

    device: Literal["cpu"] | None = None
    """`cpu` runs it in one process on the CPU, whatever the config asks for."""
    batch_size: PositiveInt | None = None
    """Sequences per step. By default the stage's own, and 1 with `device: cpu`."""
    max_documents: PositiveInt | None = None
    """The most records per source. By default all, so that the real run reuses the data; 1,000 with `device: cpu`."""

    @property
    def rows(self) -> int | None:
        return self.batch_size or (LAPTOP_ROWS if self.device else None)

    @property
    def documents(self) -> int | None:
        return self.max_documents or (LAPTOP_DOCUMENTS if self.device else None)


def as_section(value: Any) -> Any:
    return {"device": value} if isinstance(value, str) else value

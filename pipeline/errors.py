"""The one error type for a user's mistake."""

from collections.abc import Iterator
from contextlib import contextmanager

KEYED = False


class UserError(Exception):
    """Names the file and line or the key, what was found, and the remedy. Shown without a traceback."""


class StoppedError(UserError):
    """A signal ended a job that can go on."""

    def __init__(self, signal_name: str, step: int) -> None:
        super().__init__(f"stopped by {signal_name}, and saved step {step}. Repeat the command to go on.")
        self.signal_name = signal_name


class MalformedError(Exception):
    """One record is bad. `on_error` decides whether the run goes on."""


class UnavailableError(Exception):
    """A faster way cannot be taken, and the run goes on without it. The message follows a "because"."""


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Around the imports of an optional library."""
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"{what} needs the extra '{extra}' ({error}). In the clone of snakelm, run: "
            f"pip install --constraint envs/constraints.txt '.[{extra}]'"
        ) from None

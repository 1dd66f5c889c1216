"""The errors that snakelm expects, and reports without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

KEYED = False


class UserError(Exception):
    """A user's mistake. The message names the file and line or the config key, what was found, and the remedy."""


class StoppedError(UserError):
    """A signal stopped a training job after it had saved a checkpoint."""

    def __init__(self, signal_name: str, step: int) -> None:
        super().__init__(f"stopped by {signal_name}, and saved step {step}. Repeat the command to resume.")
        self.signal_name = signal_name


class MalformedError(Exception):
    """One input record is bad. The source's `on_error` decides whether it is skipped or ends the run."""


class UnavailableError(Exception):
    """An optimisation cannot be used, so the run continues without it. The message is printed after "because"."""


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Turns a failed import of an optional dependency into a `UserError` that says how to install it."""
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"{what} needs the extra '{extra}' ({error}). In the clone of snakelm, run: "
            f"pip install --constraint envs/constraints.txt '.[{extra}]'"
        ) from None

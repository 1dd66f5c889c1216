"""The one error type for a user's mistake."""


class UserError(Exception):
    """Names the file and line or the key, what was found, and the remedy. Shown without a traceback."""

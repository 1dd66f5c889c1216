"""`snakelm doctor`: checks that this machine's devices train and decode correctly."""

KEYED = False

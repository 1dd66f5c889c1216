"""The keyed store: hashes, entries, manifests and publishing."""

KEYED = False

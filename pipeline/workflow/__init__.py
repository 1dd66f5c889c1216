"""A walk over the declarations of the stages: keys, reasons and resources. It names no stage."""

KEYED = False

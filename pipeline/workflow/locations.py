"""Where the Snakefile, its rules and its demo config are."""

from pathlib import Path

DEFAULT_CONFIG = Path("config/config.yaml")


def workflow_folder() -> Path:
    """An installed package keeps them in this folder, and a checkout at its top."""
    here = Path(__file__).resolve().parent
    return here if (here / "Snakefile").exists() else here.parents[1]

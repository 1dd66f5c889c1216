"""Where the Snakefile, its rules and its demo config are."""

from pathlib import Path

DEFAULT_CONFIG = Path("config/config.yaml")


def workflow_folder() -> Path:
    """The folder of the Snakefile. An installed package has it in `pipeline/workflow/`, and a checkout at its top."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "workflow"
    return installed if (installed / "Snakefile").exists() else package.parent

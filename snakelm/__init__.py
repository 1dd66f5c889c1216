"""Load a trained model, and generate, chat and score with it. See docs/using.md and docs/extending.md."""

import importlib
from typing import TYPE_CHECKING, Any

from snakelm.package import find_our_pipeline

find_our_pipeline()

from pipeline.engine.locations import workflow_folder  # noqa: E402
from pipeline.errors import UserError  # noqa: E402
from pipeline.version import VERSION  # noqa: E402
from snakelm import rewards  # noqa: E402

if TYPE_CHECKING:
    from pipeline.report.results import results
    from snakelm.api import Conversation, Model, load

__all__ = ["SNAKEFILE", "Conversation", "Model", "UserError", "load", "results", "rewards"]
__version__ = VERSION

SNAKEFILE = str(workflow_folder() / "Snakefile")
"""For `include:` or a `module` in your own Snakefile."""


def __getattr__(name: str) -> Any:
    """The API imports torch or pandas, which a Snakefile must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'snakelm' has no attribute '{name}'")
    return getattr(importlib.import_module("pipeline.report.results" if name == "results" else "snakelm.api"), name)

import shutil
import sys

import pytest

from tests.projects import ROOT


@pytest.fixture
def hashed_code(tmp_path, monkeypatch):
    """A copy of `pipeline/` to edit. This process computes keys from the copy, and still runs the original."""
    checkout = tmp_path / "hashed"
    for package in ("pipeline", "snakelm"):
        shutil.copytree(ROOT / package, checkout / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name, module in list(sys.modules.items()):
        if name.startswith("pipeline.") and getattr(module, "ROOT", None) == ROOT:
            monkeypatch.setattr(module, "ROOT", checkout)
    return checkout / "pipeline"

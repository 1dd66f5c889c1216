"""Lets snakelm work beside a `pipeline.py` of the user's, which hides our package of that name."""

import importlib
import importlib.util
import pkgutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

KEYED = False

NAME = "pipeline"


def find_our_pipeline() -> None:
    """Python finds `pipeline.a.b` through `pipeline.a`. So once ours are imported, the name is the user's again."""
    ours = PathFinder.find_spec(NAME, [str(Path(__file__).parents[1])])
    assert ours and ours.loader, "the two packages are installed side by side"
    theirs = sys.modules.get(NAME)
    found = theirs.__spec__ if theirs else importlib.util.find_spec(NAME)
    if found and found.origin == ours.origin:
        return
    package = sys.modules[NAME] = importlib.util.module_from_spec(ours)
    try:
        ours.loader.exec_module(package)
        for child in pkgutil.iter_modules(package.__path__, f"{NAME}."):
            importlib.import_module(child.name)
    finally:
        del sys.modules[NAME]
        if theirs:
            sys.modules[NAME] = theirs

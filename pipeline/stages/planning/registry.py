"""Finds the stages: every module below `pipeline/stages/` that declares a `STAGE`."""

import importlib
import pkgutil
from functools import cache

from pipeline import stages
from pipeline.engine.planning.declarations import Pipeline
from pipeline.stages.planning.upgrades import stored_values


@cache
def the_pipeline() -> Pipeline:
    found = pkgutil.walk_packages(stages.__path__, f"{stages.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return Pipeline({module.__name__: module.STAGE for module in modules if hasattr(module, "STAGE")}, stored_values)

"""Finds the stages."""

import importlib
import pkgutil
from functools import cache

from pipeline.stages.planning.upgrades import stored_values
from pipeline.workflow.declarations import Pipeline

PACKAGE = "pipeline.stages"


@cache
def the_pipeline() -> Pipeline:
    modules = pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)
    names = [f"{PACKAGE}.{module.name}" for module in modules if not module.ispkg]
    return Pipeline((importlib.import_module(name).STAGE for name in names), stored_values)

# snakelm: from text and chats to a small chat model. README.md shows how to run it, and docs/extending.md how to
# include it in a workflow of your own.

import gc
import sys
from pathlib import Path

from snakemake.utils import min_version

min_version("9.27")

# This file lies at the top of a checkout, or in an installed package as pipeline/workflow/Snakefile.
home = Path(workflow.snakefile).parent
sys.path[:] = [folder for folder in sys.path if Path(folder) != home]
sys.path.insert(0, str(home if (home / "pipeline").is_dir() else home.parents[1]))

from pipeline.stages.planning.registry import the_pipeline
from pipeline.engine.console.handler import ConsoleHandler
from pipeline.engine.snakemake.publish_rules import PublishRules
from pipeline.engine.snakemake.adapter import SnakemakeAdapter

# Exempt the imported libraries from garbage collection, which would slow every run.
gc.freeze()

adapter = SnakemakeAdapter(the_pipeline(), workflow, config, checkpoints)
ConsoleHandler(adapter, workflow).install()
stored = adapter.stored
preflight = adapter.preflight
publishing = PublishRules(adapter)

if adapter.is_whole_workflow:

    report: "rules/captions/workflow.rst"


rule:
    name:
        "all" if adapter.is_whole_workflow else "snakelm"
    input:
        "results/report.html",


rule smoke:
    input:
        "results/smoke/report.html",


include: "rules/stage.smk"
include: "rules/download.smk"
include: "rules/data.smk"
include: "rules/train.smk"
include: "rules/evaluate.smk"
include: "rules/publish.smk"


onstart:
    adapter.on_start()


onerror:
    adapter.on_error()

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
from pipeline.terminal.console import Console
from pipeline.workflow.publish_rules import PublishRules
from pipeline.workflow.wiring import Wiring

# The libraries stay until the end. Searching them for garbage would slow every run.
gc.freeze()

wiring = Wiring(the_pipeline(), workflow, config, checkpoints)
Console(wiring, workflow).install()
stored = wiring.stored
cleared_by = wiring.cleared_by
publishing = PublishRules(wiring)

if wiring.is_whole_workflow:

    report: "rules/captions/workflow.rst"


rule:
    name:
        "all" if wiring.is_whole_workflow else "snakelm"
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
    wiring.on_start()


onerror:
    wiring.on_error()

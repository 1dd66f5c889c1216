# snakelm: from text and chats to a small chat model. See README.md.

import sys

from snakemake.utils import min_version

min_version("9.27")

sys.path.insert(0, workflow.basedir)

from pipeline.planning.wiring import Wiring

# --configfile replaces the demo config. Snakemake's `configfile:` would merge the two.
wiring = Wiring(workflow)


report: "rules/captions/workflow.rst"


wildcard_constraints:
    key="[0-9a-f]+",


rule all:
    default_target: True
    input:
        "results/report.html",


rule smoke:
    input:
        "results/smoke/report.html",


include: "rules/download.smk"
include: "rules/data.smk"
include: "rules/train.smk"
include: "rules/evaluate.smk"
include: "rules/publish.smk"


onstart:
    wiring.start(workflow.dag.needrun_jobs())


onerror:
    wiring.repeat_errors()

"""Builds the metric of docs/development.md from that page's code: one new module and one entry."""

import csv
import json
import os
import subprocess
import sys
from difflib import SequenceMatcher
from statistics import median

import pytest

from tests.extending.manual import Checkout, code_blocks
from tests.projects import ROOT

USE_THE_EDITED_CODE = """
import json
from pathlib import Path

import snakelm
from pipeline.engine.console.scores import Evaluation
from tests.projects import Project

project = Project(Path.cwd()).build()
seen = {
    "computed": sorted(project.computed),
    "summary": Evaluation(project.entry("evaluate")).scores_against(None, "sft"),
    "runs": json.loads(project.snakelm("runs", "--json").output),
    "results": snakelm.results().set_index("model").loc["sft", "similarity"],
    "code": list(project.plan().slots["evaluate"].code),
}
Path("seen.json").write_text(json.dumps(seen))
"""


def median_similarity(answers, key):
    return median(SequenceMatcher(None, answer[key], answer["reference"]).ratio() for answer in answers)


def percent(share):
    return f"{share:.1%}".replace(".0%", "%")


def test_a_new_metric_is_stored_and_shown_everywhere_and_retrains_nothing(finished):
    module, entry = code_blocks("Adding a metric")
    checkout = Checkout(finished)
    checkout.write("pipeline/evaluation/similarity.py", module)
    checkout.insert_before("pipeline/config/metrics.py", r"^\)\nMETRICS", f"{entry},")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout.root), str(ROOT)])}
    subprocess.run([sys.executable, "-P", "-c", USE_THE_EDITED_CODE], cwd=finished.folder, env=environment, check=True)
    seen = json.loads((finished.folder / "seen.json").read_text())
    assert seen["computed"] == ["evaluate", "report"]
    assert "pipeline/evaluation/similarity.py" in seen["code"]  # So an edit to the metric evaluates again.

    scores = finished.json("eval/metrics.json")["sft"]
    answers = finished.json("eval/samples.json")["sft"]["answers"]
    value = median_similarity(answers, "answer")
    baseline = median_similarity(answers, "prompt")
    error = scores["similarity_standard_error"]
    assert (scores["similarity"], scores["baselines"]["echo"]) == pytest.approx((value, baseline))
    assert scores["chats_answered"] == len(answers) == 3
    assert error > 0
    assert scores["measured_on"]["similarity"] == scores["measured_on"]["exact_match"]

    figure = f"{percent(value)} ± {percent(error)}"
    assert f"median similarity {figure} on 3 chats (echo: {percent(baseline)})" in seen["summary"]
    assert seen["runs"][-1]["scores"]["similarity"] == seen["results"] == scores["similarity"]
    page = (finished.results / "report.html").read_text()
    assert f"{figure}<small>n = 3</small>" in page
    assert f"where repeating the prompt gets {percent(baseline)}" in page
    with (finished.results / "tables" / "scores.csv").open(newline="") as file:
        *_, row = csv.DictReader(file)
    assert float(row["Median similarity (standard error)"]) == error

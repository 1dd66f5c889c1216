"""The data role that docs/development.md adds with one entry, one module and one rule."""

import json
import subprocess
import sys

import pytest

from pipeline.data.documents import read_documents
from tests.extending.manual import Checkout, code_blocks
from tests.projects import ROOT, questions, stories, write_jsonl

# One process runs the edited copy. It inspects the file, builds the results, and lets Snakemake read the rules.
SCRIPT = """
import sys
sys.path[:0] = sys.argv[1:]
from pathlib import Path
from snakemake.cli import main
from tests.projects import Project

project = Project(Path.cwd())
print(project.snakelm("inspect", "probes.jsonl", "--as", "probes").output)
target = "results/probes/probes.jsonl"
try:
    main([target, "--dry-run", "--cores", "1", "-s", f"{sys.argv[1]}/Snakefile", "--configfile", "my.yaml"])
except SystemExit as stop:
    assert not stop.code
project.build("probes", "data", "chats")
"""


@pytest.mark.slow
def test_the_role_is_configured_inspected_held_out_and_published(project):
    entry, module, rule = code_blocks("Adding a data role")
    checkout = Checkout(project)
    checkout.insert_before("pipeline/config/data_roles.py", r"^\)\nDATA_ROLES", entry)
    checkout.write("pipeline/stages/data/probes.py", module)
    checkout.append("rules/data.smk", rule)
    prompts = [questions(1)[0]["question"].upper(), stories(1)[0]]
    write_jsonl(project.folder / "probes.jsonl", [{"prompt": prompt} for prompt in prompts])
    project.configure(data={"probes": "probes.jsonl"})

    command = [sys.executable, "-P", "-c", SCRIPT, checkout.root, ROOT]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, check=False)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert "as probes" in output
    assert "rule probes:" in output

    published = map(json.loads, (project.results / "probes" / "probes.jsonl").read_text().splitlines())
    assert [record["messages"] for record in published] == [[{"role": "user", "content": one}] for one in prompts]
    assert project.json("chats/manifest.json")["counts"]["dropped"] == {"benchmark prompt": 1}
    assert project.json("data/manifest.json")["counts"]["dropped"] == {"prompt held out": 1}
    assert stories(1)[0] not in [document.text for document in read_documents(project.results / "data/train.parquet")]

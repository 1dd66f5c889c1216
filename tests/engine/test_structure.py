"""The rules, the declarations and Snakemake's own picture of them agree."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline import engine, store
from pipeline.config import training_stages
from pipeline.stages.planning.models import MODEL_STAGES, parent_stages
from pipeline.stages.planning.registry import the_pipeline
from tests.projects import ROOT, pairs, write_jsonl

STAGES = the_pipeline().stages


def written_rules():
    """The text of each stage's rule."""
    text = "".join(path.read_text() for path in sorted((ROOT / "rules").glob("*.smk")))
    return dict(re.findall(r"^use rule stage as (\w+) with:\n((?: .*\n)+)", text, re.MULTILINE))


def edges(rule, kinds="stored"):
    """The stages that a rule reads from. Some rules take them from the table of training stages."""
    names = {"parent_stages": parent_stages, "MODEL_STAGES": MODEL_STAGES, "STAGES": training_stages.STAGES}
    return {stage for call in re.findall(rf"(?:{kinds})\((.*)\)", rule) for stage in eval(f"[{call}]", names)}


def test_each_rule_says_what_its_stage_declares():
    written = {
        name: (edges(rule), "localrule: True" in rule, f'stage="{name}"' in rule)
        for name, rule in written_rules().items()
    }
    assert written == {name: (set(stage.reads), stage.local, True) for name, stage in STAGES.items()}
    checks = {name for name, stage in STAGES.items() if stage.preflight_for}
    waiting = {name for name, rule in written_rules().items() if edges(rule, "preflight") == checks}
    assert waiting == {name for name, stage in STAGES.items() if stage.trains}
    assert {name for name, stage in STAGES.items() if stage.local} >= {
        "download",
        "list_hub",
        "fetch_hub",
        "fetch_tokenizer",
        "fetch_tasks",
        "adopt",
    }


@pytest.mark.slow
def test_the_rule_graph_is_that_of_the_rules_text(project):
    write_jsonl(project.folder / "pairs.jsonl", pairs(10))
    everything = {"preferences": "pairs.jsonl", "text": ["corpus", "http://127.0.0.1:9/a.jsonl", {"hub": "a/b"}]}
    everything["problems"] = "chats.jsonl"
    experiments = {"hub": {"model": None, "sft": {"init": "some/model"}}, "named": {"tokenizer": {"kind": "tiktoken"}}}
    project.configure(data=everything, experiments=experiments, eval={"tasks": "hellaswag"})
    graph = project.snakemake("all", "results/export/model.gguf", "--rulegraph").output
    names = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    drawn = {(names[start], names[end]) for start, end in re.findall(r"(\d+) -> (\d+)", graph)}
    drawn = {(start, end) for start, end in drawn if end in STAGES and start != "replan"}
    written = {(start, name) for name, rule in written_rules().items() for start in edges(rule, "stored|preflight")}
    assert set(STAGES) <= set(names.values())
    assert drawn <= written
    assert len(drawn) > 0.7 * len(written)


def test_the_engine_names_no_stage():
    """`report` and `split` are also words of Snakemake and of Python."""
    quoted = "|".join(STAGES.keys() - {"report"})
    files = [path for package in (store, engine) for path in Path(package.__file__).parent.rglob("*.py")]
    assert len(files) > 20
    assert [path.name for path in files if re.search(rf"""["'/]({quoted})["'/]""", path.read_text())] == []


def test_nothing_reads_the_command_line_behind_snakemake_s_back():
    files = [ROOT / "Snakefile", *ROOT.glob("rules/*.smk"), *ROOT.glob("pipeline/**/*.py")]
    assert [path.name for path in files if "sys.argv" in path.read_text()] == ["commands.py"]  # It only prints it.


def test_reading_the_snakefile_imports_nothing_heavy():
    script = (
        "import sys, snakelm, snakelm.settings\n"
        "import pipeline.engine.console.handler, pipeline.engine.snakemake.publish_rules\n"
        "from pipeline.stages.planning.registry import the_pipeline\n"
        "from pipeline.config.families import SAVED_FAMILIES, family\n"
        "the_pipeline(), [family(arch, SAVED_FAMILIES) for arch in SAVED_FAMILIES]\n"
        "print(*sys.modules)"
    )
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "pipeline.stages.train.sft" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "datasets", "tokenizers", "transformers", "matplotlib"}


@pytest.mark.end_to_end
def test_a_stage_is_added_with_the_one_module_and_the_one_rule_that_the_manual_shows(finished):
    manual = (ROOT / "docs" / "development.md").read_text().partition("## Adding a stage")[2]
    module, rule = re.findall(r"```\w+\n(.*?)```", manual, re.DOTALL)[:2]
    code = finished.copy_code()
    (code / "pipeline" / "stages" / "data" / "longest.py").write_text(module)
    with (code / "rules" / "data.smk").open("a") as file:
        file.write(f"\n\n{rule}")
    assert finished.snakemake("all", "results/longest/document.txt").stages == {"longest"}
    assert len((finished.results / "longest" / "document.txt").read_text()) > 100
    refused = finished.configure(data={"text": None}, model=None, sft={"init": "some/model"})
    assert "needs data.text" in refused.snakemake("results/longest/document.txt", check=False).output

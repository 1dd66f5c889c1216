"""The folders of `examples/`, unedited, and what a user does next."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

import snakelm
from tests.projects import ROOT, Project, edit, forget_own_modules, write_jsonl

pytestmark = pytest.mark.slow


class Example(Project):
    """A copy of one folder. `site` holds an installed snakelm, which its commands then use."""

    def __init__(self, name, tmp_path, site=None):
        super().__init__(Path(shutil.copytree(ROOT / "examples" / name, tmp_path / name)))
        if (self.folder / "Snakefile").exists():
            self.code = self.folder
        self.environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        if site:
            self.environment["PYTHONPATH"] = str(site)
        if (config := self.folder / "config" / "config.yaml").exists():
            shutil.copyfile(config, self.folder / "my.yaml")  # `build` reads this one.

    def run(self, command, check=True):
        return self._call(command, check, shell=True, env=self.environment)


@pytest.fixture(scope="module")
def site(once):
    """The wheel's files come first on the path, and only the dependencies are borrowed from this environment."""

    def build(folder):
        command = [sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT]
        subprocess.run(command, check=True, capture_output=True)
        zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")

    return once("wheel", build) / "site"


def test_the_wheel_has_every_file_of_the_package_and_can_start_a_project(tmp_path, site):
    files = [path.relative_to(ROOT) for path in ROOT.glob("pipeline/**/*.*") if "__pycache__" not in path.parts]
    assert len(files) > 100
    assert [path for path in files if not (site / path).exists()] == []
    example = Example("own-loss", tmp_path, site)
    result = example.run("snakelm init demo && cd demo && snakelm run smoke --dry-run -p")
    assert f"PYTHONPATH={site} exec" in result.output
    assert {"pretrain", "sft", "report"} <= result.stages


@pytest.mark.end_to_end
def test_one_call_follows_a_change_through_included_rules_of_the_installed_package(tmp_path, site):
    """The first call also asks for the report, and for a file whose name depends on the source that a rule makes."""
    example = Example("include", tmp_path, site)
    (example.folder / "pipeline.py").write_text("raise SystemExit('the wrong pipeline')")
    summary = example.folder / "summary.txt"

    def expected_summary():
        return f"{example.json('eval/metrics.json')['pretrain']['bits_per_byte']:.4f} bits per byte\n"

    everything = "snakelm run all results/tokens/train.bin results/report.html --cores 1"
    assert example.run(everything).trained == {"pretrain"}
    assert example.json("pretrain/manifest.json")["kernels"] == "native"
    assert (example.results / "tokens" / "train.bin").stat().st_size > 10_000
    assert (example.results / "report.html").exists()
    first = summary.read_text()
    assert first == expected_summary()
    assert example.run(everything).idle

    # The store gets the model of smaller tables from this process, and the next call has to go back to it.
    made = example.folder / "made" / "tables.jsonl"
    tables = made.read_bytes()
    write_jsonl(made, [{"text": f"{a} times {b} is {a * b}."} for a in range(1, 21) for b in range(1, 21)])
    shutil.copyfile(example.folder / "config.yaml", example.folder / "my.yaml")
    example.build("eval", publish=False)
    made.write_bytes(tables)
    edit(example.folder / "config.yaml", "largest: 30", "largest: 20")
    assert example.run("snakemake --cores 1").trained == set()
    assert first != summary.read_text() == expected_summary()


@pytest.mark.end_to_end
def test_one_call_follows_a_change_through_a_module(tmp_path):
    example = Example("module", tmp_path)
    answer = example.folder / "answer.txt"

    def answered():
        model = snakelm.load(example.results / "sft" / "model")
        return model.generate("What is the capital of Italy?", chat=True, max_tokens=16) + "\n"

    settings = yaml.safe_load((example.folder / "config.yaml").read_text())["language_model"]
    (example.folder / "my.yaml").write_text(yaml.safe_dump(settings))
    example.configure(data={"chats": None}).build("pretrain", publish=False)  # This only saves time.
    assert example.run("snakemake --cores 1").trained == {"sft"}
    first = answer.read_text()
    assert first == answered()
    assert example.snakemake(configfile=False).idle
    edit(example.folder / "capitals.txt", "Rome", "Milan")
    assert example.run("snakemake --cores 1").trained == {"sft"}
    assert first != answer.read_text() == answered()
    (example.folder / "capitals.txt").touch()
    assert example.snakemake("results/sft/model", configfile=False).trained == set()


def test_a_module_names_errors_after_its_checkpoint_and_refuses_a_prefix(tmp_path):
    example = Example("module", tmp_path)

    def output():
        return example.snakemake(configfile=False, check=False).output

    edit(example.folder / "config.yaml", "{synthetic: stories, max_documents: 200}", "lost.txt")
    assert "snakelm: error: data.text: lost.txt does not exist" in output()
    (example.folder / "lost.txt").write_bytes(b"a\0b\0\0\0c")
    assert "snakelm: error: lost.txt" in output()
    edit(example.folder / "Snakefile", "    config:\n", '    prefix:\n        "lm"\n    config:\n')
    assert "prefix: cannot move results/" in output()


READER = """
include: "{snakefile}"

rule copy:
    input: "results/{{name}}"
    output: "copies/{{name}}"
    shell: "cp {{input}} {{output}}"
"""


@pytest.mark.end_to_end
def test_a_rule_that_reads_any_result_file_follows_a_change(finished):
    names = ["data/train.parquet", "tokenizer/tokenizer.json", "tokens/train.bin", "chats/train.safetensors"]
    names += ["sft/model/model.safetensors", "sft/ckpt_60/model.safetensors", "sft/metrics.jsonl", "sft/manifest.json"]
    names += ["eval/samples.json", "tables/scores.csv", "report.html", "export/model.gguf"]
    (finished.folder / "Snakefile").write_text(READER.format(snakefile=ROOT / "Snakefile"))
    finished.code = finished.folder
    targets = [f"copies/{name}" for name in names]

    def copied():
        finished.snakemake(*targets)
        return {name: (finished.folder / "copies" / name).read_bytes() for name in names}

    finished.build("export")
    before = copied()
    (finished.folder / "corpus" / "b.jsonl").unlink()
    finished.prepare("report", "export")
    after = copied()
    assert after == {name: (finished.results / name).read_bytes() for name in names}
    assert [name for name in names if after[name] == before[name]] == []
    assert finished.snakemake(*targets).idle


def test_an_own_model_gets_the_whole_workflow_and_runs_elsewhere_only_if_trusted(tmp_path, own_modules):
    """The test of the walk-through runs this example through Snakemake, and edits its code."""
    example = Example("own-model", tmp_path)
    assert {"pretrain", "sft"} <= example.build().computed
    assert "gated_conv:GatedConvSettings" in (example.results / "report.html").read_text()
    scores = example.json("eval/metrics.json")
    assert scores["sft"]["chat_loss"] < scores["pretrain"]["chat_loss"]

    forget_own_modules(tmp_path)
    for path in example.folder.glob("*.py"):
        path.unlink()
    chat = ["chat", "results/sft/model", "--max-tokens", "5"]
    refused = example.snakelm(*chat, typed=b"Hello\n", check=False)
    assert refused.status != 0
    assert "--trust-remote-code" in refused.output
    assert example.snakelm(*chat, "--trust-remote-code", typed=b"Hello\n").output.strip()


def test_an_own_loss_trains_beside_the_usual_one_and_is_in_the_key(tmp_path, own_modules):
    example = Example("own-loss", tmp_path).build("pretrain", "experiments/z-loss/pretrain")
    usual, own = (example.metrics(f"{run}pretrain") for run in ("", "experiments/z-loss/"))
    assert own[0]["val_loss"] == pytest.approx(usual[0]["val_loss"], abs=1e-3)
    assert own[0]["val_loss_z"] == pytest.approx(own[0]["val_loss"] ** 2, rel=0.01)  # Both are ln V at first.
    assert own[-1]["val_loss"] != usual[-1]["val_loss"]
    edit(example.folder / "losses.py", "WEIGHT = 0.01", "WEIGHT = 0.1")
    output = example.notices()
    assert "pretrain: out of date because the code in losses.py changed" in output
    assert not re.search("^pretrain: will restart", output, re.MULTILINE)


def test_an_own_reward_judges_the_answers_of_a_hub_model(tmp_path, own_modules):
    """Two small steps. Learning the format takes minutes."""
    example = Example("own-reward", tmp_path)
    example.run("python make_questions.py")
    small = {"steps": 2, "batch_size": 1, "group_size": 4, "max_tokens": 16, "eval_tokens": 100, "log_every": 1}
    example.configure(rl=small | {"snapshots": [], "keep_state": False}).build("rl")
    records = example.metrics("rl")
    assert 0 < records[0]["reward"] < 1 and any(record["grad_norm"] for record in records)
    assert (example.results / "rl/adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("first", ["import snakelm, pipeline", "import pipeline, snakelm"])
def test_the_api_works_beside_a_pipeline_py_of_the_user_s(finished, first):
    (finished.folder / "pipeline.py").write_text("MINE = True\n")
    script = f"{first}; print(pipeline.MINE, snakelm.load('results/sft/model').score('Hello')['bytes'])"
    assert finished.python(script).output.split() == ["True", "5"]


OWN_SNAKEFILE = """
import snakelm

config["data"] = {"text": "made/corpus.txt"}

include: snakelm.SNAKEFILE

rule corpus:
    output: "made/corpus.txt"
    shell: "seq -f 'Line %g of a text that a rule has made.' 5000 > {output}"
"""


def test_a_snakefile_can_make_its_config_in_python(tmp_path):
    (tmp_path / "Snakefile").write_text(OWN_SNAKEFILE)
    project = Project(tmp_path)
    project.code = tmp_path
    result = project.snakemake("results/data/manifest.json", "--until", "made_sources", configfile=False)
    assert {"corpus", "made_sources"} <= result.stages
    assert "tokens" in project.dry_run("results/tokens/train.bin", configfile=False).stages

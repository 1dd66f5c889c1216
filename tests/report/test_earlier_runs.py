import html
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from datetime import datetime
from functools import partial
from pathlib import Path

import pytest

from pipeline.config.loading import read_config
from pipeline.store.runs import run_id
from tests.projects import ROOT, Project
from tests.report.files import page, rows
from tests.training.interruptions import at_step, crash


def pretraining(project):
    return run_id(project.plan().slots["pretrain"])


def test_earlier_runs_stand_beside_this_one_and_change_no_key(finished, monkeypatch):
    first = pretraining(finished)
    first_loss = finished.json("pretrain/manifest.json")["best_val_loss"]
    first_bits = finished.json("eval/metrics.json")["pretrain"]["bits_per_byte"]
    assert "Earlier runs" not in page(finished)
    finished.configure(data={"chats": None}, tokenizer={"vocab_size": 300}).build("eval")
    other_tokens = pretraining(finished)
    finished.configure(tokenizer={"vocab_size": 400}, pretrain={"lr": 0.003, "checkpoint_every": 5})
    at_step(monkeypatch, 12, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        finished.build()
    stopped = pretraining(finished)
    finished.configure(pretrain={"lr": "auto", "steps": 30, "continue_from": first})
    planned = finished.plan().slots["report"].key
    finished.build()

    listed = {row["Id"]: row for row in rows(finished, "earlier")}
    assert list(listed) == [pretraining(finished), stopped, other_tokens, first]
    assert [(row["State"], row["Steps"], row["Not comparable"]) for row in listed.values()] == [
        ("this run", "30", ""),
        ("unfinished, of 20 steps", "10", ""),
        ("finished", "20", "Loss"),
        ("finished", "20", ""),
    ]
    assert (float(listed[first]["Loss"]), float(listed[first]["Bits per byte"])) == (first_loss, first_bits)
    assert "pretrain.lr: 0.003" in listed[stopped]["Differs in"]
    assert "tokenizer.vocab_size: 300" in listed[other_tokens]["Differs in"]
    shown = page(finished)
    assert re.search(rf"Pretraining continued {first} from step \d+ to step 30", shown)
    assert f"({float(listed[other_tokens]['Loss']):.4f})" in shown
    curves = re.findall(r">(pretrain-\w+)</text>", shown)
    assert curves == [stopped, first]

    finished.snakelm("prune", "--yes")
    assert not list(finished.results.glob(f".store/{other_tokens.replace('-', '/')}*"))
    plan = finished.plan()
    assert (plan.slots["report"].key, plan.slots["report"].key in plan.pending) == (planned, False)


def test_the_runs_of_an_earlier_release_are_listed_with_their_scores(finished):
    with tarfile.open(ROOT / "tests" / "formats" / "release-0.1.0" / "finished.tar.xz") as archive:
        archive.extractall(finished.folder / "old", filter="data")
    old = Project(finished.folder / "old")
    shutil.copytree(old.results / ".store", finished.results / ".store", dirs_exist_ok=True)
    name = "sft-" + old.json("sft/manifest.json")["key"][:8]
    chat_loss = old.json("eval/metrics.json")["sft"]["chat_loss"]
    listed = {run["id"]: run for run in json.loads(finished.snakelm("runs", "--json").output)}
    assert listed[name]["scores"]["chat_loss"] == chat_loss
    finished.configure(report={"include_text": False}).build()
    (row,) = (row for row in rows(finished, "earlier") if row["Id"] == name)
    assert float(row["Chat loss"]) == chat_loss
    assert "Chat loss" in row["Not comparable"]


@pytest.mark.end_to_end
def test_the_report_has_a_date_and_baselines_and_its_command_reproduces_the_run(finished, monkeypatch):
    finished.configure(eval={"prompts": ["Кто это? $HOME `id` 'EOF'\nEOF\n"]})
    # As with `--config eval={max_tokens: 5}`.
    monkeypatch.setattr("tests.projects.read_config", partial(read_config, overrides={"eval": {"max_tokens": "5"}}))
    finished.build()
    shown = page(finished)
    date = datetime.fromisoformat(re.search(r'<time datetime="(.*?)"', shown)[1])
    assert 0 <= (datetime.now().astimezone() - date).total_seconds() < 600
    baselines = finished.json("eval/metrics.json")["sft"]["baselines"]
    assert (
        f"xz compressor gets {baselines['xz']:.3f} and the untrained model gets {baselines['untrained']:.3f}" in shown
    )
    constant = re.search(r"the commonest answer gets ([\d.]+)%", shown)[1]
    assert float(constant) == pytest.approx(100 * baselines["commonest_answer"], abs=0.05)

    (finished.folder / "my.yaml").unlink()
    command = html.unescape(re.search(r'<pre id="command">(.*?)</pre>', shown, re.DOTALL)[1])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": finished.folder, "env": os.environ | {"PATH": path}, "capture_output": True, "text": True}
    stored = sorted(finished.results.glob(".store/*/*/done"))
    subprocess.run(["sh", "-ec", command], check=True, **options)
    assert sorted(finished.results.glob(".store/*/*/done")) == stored
    assert finished.json(".store/command.json")["configfiles"] == ["reproduce.yaml"]
    assert page(finished) == shown

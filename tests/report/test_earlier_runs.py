import csv
import html
import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from pipeline.store.runs import run_id
from tests.training.interruptions import at_step, crash


def rows(project, name):
    with (project.results / "tables" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def page(project):
    return (project.results / "report.html").read_text(encoding="utf-8")


def pretraining(project):
    return run_id(project.plan().slots["pretrain"])


def test_earlier_runs_stand_beside_this_one_and_change_no_key(finished, monkeypatch):
    first = pretraining(finished)
    first_loss = finished.json("pretrain/manifest.json")["best_val_loss"]
    first_bits = finished.json("eval/metrics.json")["pretrain"]["bits_per_byte"]
    assert "Earlier runs" not in page(finished)
    finished.configure(data={"chats": None}, tokenizer={"vocab_size": 300}).build()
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


def test_the_report_has_a_date_and_baselines_and_its_command_reproduces_the_run(finished):
    finished.configure(eval={"prompts": ["Кто это? $HOME `id` 'EOF'\nEOF\n"]})
    finished.snakemake("--config", "eval={max_tokens: 5}")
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

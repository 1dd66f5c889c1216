"""Follows each guide of `docs/guides/` on small data, and checks its results."""

import csv
import html
import json
import re
import shutil

import openpyxl
import pytest

import snakelm
from tests.answers.jobs import read_csv, requests, write_csv
from tests.engine.slurm import WITHOUT_ACCOUNTING, beside_slurm
from tests.export.servers import Ollama
from tests.guides.pages import GUIDES, TYPED_INTO_CHAT, Reader
from tests.projects import ROOT, Project, edit, stories

pytestmark = pytest.mark.end_to_end


@pytest.fixture
def reader(tmp_path):
    """Has some documents, and works beside a clone whose profiles a test may edit."""
    reader = Reader(tmp_path / "work", shrink=60)
    clone = tmp_path / "snakelm"
    shutil.copytree(ROOT / "profiles", clone / "profiles")
    for name in ("Snakefile", "rules", "config", "envs", "examples", "pipeline", "snakelm"):
        (clone / name).symlink_to(ROOT / name)
    (reader.folder / "my-texts").mkdir()
    texts = stories(750)
    for number in range(5):
        (reader.folder / "my-texts" / f"{number}.txt").write_text("\n\n".join(texts[number::5]))
    return reader


def test_own_documents(reader):
    reader.follow("own-documents.md")
    first, longer = sorted(json.loads(reader.snakelm("runs", "--json").output), key=lambda run: run["steps"])
    assert (first["steps"], longer["steps"]) == (10, 30)
    assert longer["settings"]["pretrain.continue_from"] == first["id"]
    assert longer["loss"] < first["loss"]
    [written] = reader.outputs("snakelm generate")
    assert len(written.split()) > 5


def test_spreadsheet(tmp_path):
    reader = Reader(tmp_path / "work", shrink=1)
    table = re.search(r"^\| Request .*?\n\n", (GUIDES / "spreadsheet.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    # Two of these are held out, which a standard error needs.
    rows += [["Add these.", f"{number} and 2", f"They make {number + 2}."] for number in range(9)]
    book = openpyxl.Workbook()
    for row in (header, *rows):
        book.active.append(row)
    book.save(reader.folder / "requests.xlsx")

    with Ollama(tmp_path).serving() as ollama:

        def keep_it_small(script):
            if "snakelm run" in script:
                reader.configure(eval={"max_tokens": 4, "prompts": ["Hello"]})
            # `ollama run` has no options for these. Two threads take minutes while other tests hold a core.
            if "ollama run" in script:
                limits = {"from": "my-model", "parameters": {"num_thread": 1, "num_predict": 16}}
                ollama("api/create", model="my-model", stream=False, **limits)

        reader.environment["OLLAMA_HOST"] = ollama.host
        reader.follow("spreadsheet.md", before=keep_it_small)
        served = ollama.chat("my-model", [{"role": "user", "content": TYPED_INTO_CHAT.strip()}])
    scores = reader.json("eval/metrics.json")
    assert scores["sft"]["chat_loss"] < scores["start"]["chat_loss"]
    [answer] = reader.outputs("snakelm chat")
    assert "fox" in served["message"]["content"]
    assert served["message"]["content"] in answer
    [run_in_ollama] = reader.outputs("ollama run")
    assert re.search("[A-Za-z]{3}", run_in_ollama)  # Ollama samples, so the words vary.


def test_labelled_sheet(tmp_path):
    reader = Reader(tmp_path / "work", shrink=1)
    header = ("text", "category")
    write_csv(reader.folder / "train.csv", [header, *requests()[80:]])
    write_csv(reader.folder / "test.csv", [header, *requests()[:80]])
    write_csv(reader.folder / "new.csv", [("ticket", "text"), (1, "Where is my refund"), (2, "")])

    def keep_it_small(script):
        if "snakelm run" in script:
            reader.configure(sft={"epochs": 8})

    try:
        reader.follow("labelled-sheet.md", before=keep_it_small)
    finally:
        if reader.server:
            reader.server.terminate()
            reader.server.communicate()
    assert [row["prediction"] for row in read_csv(reader.folder / "predictions.csv")] == ["billing", ""]
    [answer] = reader.outputs("ask.py")
    # The toy model has seen few of these words, so its label may be any.
    [expected] = snakelm.load(reader.folder / "results/sft/model").predict(["I have lost my card"])
    assert answer.split() == [*expected["prediction"].split(), str(expected["confidence"])]


@pytest.mark.usefixtures("own_modules")
def test_own_architecture(reader):
    reader.follow("own-architecture.md")
    scores = snakelm.results(reader.folder)
    assert set(scores.run) == {f"{name}seed-{seed}" for name in ("", "conv_") for seed in range(3)}
    assert scores.bits_per_byte.nunique() == 6
    with (reader.results / "tables" / "runs.csv").open() as file:
        flops = [float(run["FLOPs"]) for run in csv.DictReader(file)]
    assert 1 < max(flops) / min(flops) < 1.1

    report = html.unescape(re.sub(r"<[^>]+>", "", (reader.results / "report.html").read_text()))
    assert re.search(r"Of 6 runs, \w+ is best, .* It leads \w+ by .* That lead is .* the seeds explain \(they", report)

    network = reader.folder / "gated_conv_network.py"
    edit(network, "The simplest cache", "A plain cache")
    assert not reader.pending()
    edit(network, "F.glu(", "2 * F.glu(")
    assert "the code in gated_conv_network.py changed" in reader.notices()
    assert not reader.pending(*(f"experiments/seed-{seed}/pretrain" for seed in range(3)))
    for seed in range(3):
        assert reader.pending(f"experiments/conv_seed-{seed}/pretrain") == {"pretrain"}


def test_cluster(reader, tmp_path):
    with (tmp_path / "snakelm" / "profiles" / "slurm" / "config.yaml").open("a") as profile:
        profile.write(WITHOUT_ACCOUNTING)

    def prepare_the_data(script):
        """Each job under Slurm takes seconds to start, and tests/engine/test_slurm.py submits the data stages."""
        if "--profile" in script:
            reader.build("tokens", publish=False)

    reader.follow("cluster.md", beside_slurm(), before=prepare_the_data)
    [output] = reader.outputs("--profile")
    assert re.search(r"submitted with SLURM jobid \d+ \(log: \S+/rule_pretrain/", output)

    local = Project(shutil.copytree(reader.folder, tmp_path / "local", ignore=shutil.ignore_patterns("results", ".*")))
    here, there = (one.json("eval/metrics.json")["pretrain"] for one in (local.build("eval"), reader))
    assert there["bits_per_byte"] == pytest.approx(here["bits_per_byte"], rel=0.01)
    assert "bits per byte" in (reader.results / "report.html").read_text()

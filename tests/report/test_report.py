import csv
import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import snakelm
from pipeline.errors import UserError
from pipeline.report import scaling
from pipeline.report.tables import table, write_csv
from tests.projects import ROOT, needs_program, questions, write_jsonl
from tests.report.files import page, rows

SYNTHETIC_IDS = 585
CLIPPED_LABELS = """[...document.querySelectorAll("svg text")].filter(label => {
    const inner = label.getBoundingClientRect(), outer = label.ownerSVGElement.getBoundingClientRect();
    return inner.left < outer.left || inner.right > outer.right || inner.top < outer.top || inner.bottom > outer.bottom;
}).map(label => label.textContent)"""


def test_a_cell_that_a_spreadsheet_would_run_stays_text(tmp_path):
    rows = [{"=a": "=1+1", "b": " @x", "c": -1.5, "d": 'say "hi",\rthen go'}, {"c": 3, "b": "NA", "empty": None}]
    write_csv(table(rows), tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=a", "b", "c", "d"],
            ["'=1+1", "' @x", "-1.5", 'say "hi",\rthen go'],
            ["", "NA", "3", ""],
        ]


def test_results_without_an_evaluation_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"has no eval/metrics\.json"):
        snakelm.results(tmp_path)


def test_experiments_stand_in_the_results_and_compare_where_their_held_out_chats_are_the_same(finished):
    write_jsonl(finished.folder / "held.jsonl", questions(63)[60:])
    write_jsonl(finished.folder / "other.jsonl", questions(66)[63:])
    write_jsonl(finished.folder / "fewer.jsonl", questions(10))
    experiment = {"data": {"chats": "fewer.jsonl"}, "sft": {"steps": 2}}
    finished.configure(data={"chat_validation": "held.jsonl"}, sft={"steps": 1}, experiments={"007": experiment})
    finished.build()
    assert "cannot be compared between the runs" not in page(finished)
    stages = [(row["Stage"], row["Run"], row["Jobs"], row["Steps"]) for row in rows(finished, "stages")]
    assert {("tokens", "", "2", ""), ("sft", "base", "1", "1"), ("sft", "007", "1", "2")} <= set(stages)

    frame = snakelm.results(finished.folder).set_index(["run", "model"])
    assert list(frame.index) == [(run, model) for run in ("base", "007") for model in ("pretrain", "sft")]
    assert list(frame.columns[:4]) == ["bits_per_byte", "loss", "chat_loss", "exact_match"]
    scores = finished.json("experiments/007/eval/metrics.json")["sft"]
    assert frame.loc[("007", "sft"), "chat_loss"] == scores["chat_loss"]
    assert frame.loc[("007", "sft"), "generation.unbalanced_share"] == scores["generation"]["unbalanced_share"]
    assert list(snakelm.results(finished.results / "experiments" / "007").run) == ["007", "007"]

    finished.configure(experiments={"007": {"data": {"chat_validation": "other.jsonl"}}}).build()
    assert "cannot be compared between the runs: chat loss, exact match, token F1." in page(finished)


def test_without_include_text_no_private_text_is_in_the_report_the_tables_or_the_card(finished):
    write_jsonl(finished.folder / "chats.jsonl", [chat | {"answer": "SECRET"} for chat in questions(20)])
    experiments = {"a": {"eval": {"prompts": ["SECRET too"]}}}
    finished.configure(sft={"steps": 1}, eval={"prompts": ["SECRET prompt"]}, experiments=experiments)

    def shared():
        paths = [
            *finished.results.glob("tables/*"),
            finished.results / "report.html",
            finished.results / "sft/model/README.md",
        ]
        return "".join(path.read_text() for path in paths)

    finished.build()
    assert "training chats: “SECRET”" in shared()
    assert "<mark>SECRET&lt;|im_end|&gt;</mark>" in shared()
    finished.configure(report={"include_text": False}).build()
    assert "SECRET" not in shared()
    assert "little" not in shared().replace("differ a little", "")


def test_the_comparison_recipe_gives_each_family_equal_flops(project):
    (project.folder / "my.yaml").write_text((ROOT / "config" / "compare.yaml").read_text())
    runs = project.plan().runs.values()
    flops = [run.setup.model.flops_per_token(SYNTHETIC_IDS, 128) * run.config.pretrain.steps for run in runs]
    assert max(flops) < 1.1 * min(flops)


@pytest.mark.slow
def test_tensorboard_gets_the_same_numbers(project):
    project.configure(pretrain={"tensorboard": True, "steps": 4, "log_every": 2}).build("pretrain")
    events = EventAccumulator(str(project.results / "tensorboard" / "pretrain")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == pytest.approx(
        {r["step"]: r["loss"] for r in project.metrics("pretrain")}
    )


@pytest.mark.slow
def test_snakemake_s_own_report_has_captions_and_categories(finished):
    finished.snakemake("--report", "snakemake.html")
    text = (finished.folder / "snakemake.html").read_text()
    assert all(words in text for words in ("Scores", "Training", "One row per run", "metrics.jsonl"))


def test_a_sweep_s_report_works_in_a_browser_with_no_request_and_no_error(finished, monkeypatch):
    from playwright.sync_api import sync_playwright

    chromium = needs_program("chromium")
    monkeypatch.setattr(scaling, "RESAMPLES", 10)
    sweep = {"model.width": [16, 32, 64], "pretrain.steps": [2, 4, 16]}
    settings = {"max_documents": 2, "max_tokens": 1}
    finished.configure(data={"chats": None}, sft=None, eval=settings, sweep=sweep).build()
    address = (finished.results / "report.html").as_uri()
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        tab = browser.new_page(viewport={"width": 380, "height": 700})
        tab.on("request", lambda request: request.url == address or problems.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, problems.append)
        tab.goto(address)
        text = tab.inner_text("body")
        assert text.index("Of 9 runs, width-64_steps-16 is best") < text.index("Rank") < text.index("What to train")
        assert re.search(r"It leads \S+ by [\d.]+ with [\d.]+ times the FLOPs", text)
        assert "<script>alert(1)</script>" in text
        assert tab.evaluate("document.documentElement.scrollWidth") <= 380
        assert tab.evaluate(CLIPPED_LABELS) == []
        place = tab.locator("#runs th").all_inner_texts().index("pretrain.steps") + 1
        for expected in (["2", "16"], ["16", "2"]):
            tab.click(f"#runs th:nth-child({place})")
            assert tab.locator(f"#runs td:nth-child({place})").all_inner_texts()[::8] == expected
    assert problems == []

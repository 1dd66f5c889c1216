import csv
import itertools
import re

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import snakelm
from pipeline.errors import UserError
from pipeline.report.runs import Run
from pipeline.report.scaling import Point, fit
from pipeline.report.tables import table, write_csv
from pipeline.report.warnings import harmful_spikes, no_better_than_baselines, spikes
from tests.projects import ROOT, needs_program, questions, write_jsonl

SYNTHETIC_IDS = 585


def chinchilla(noise=0.0, sizes=(1e6, 4e6, 2e7, 1e8), budgets=(2e7, 1e8, 5e8, 3e9), seed=0):
    random = np.random.default_rng(seed)
    return [
        Point(n, d, 1.69 + 406.4 / n**0.34 + 410.7 / d**0.28 + noise * random.standard_normal(), 6 * n * d)
        for n, d in itertools.product(sizes, budgets)
    ]


@pytest.mark.slow
def test_the_fit_recovers_known_exponents_and_the_best_size():
    exact = fit(chinchilla())
    assert exact.law == pytest.approx((1.69, 406.4, 410.7, 0.34, 0.28), rel=1e-3)
    sizes = np.geomspace(1e6, 1e10, 20_000)
    searched = sizes[np.argmin(406.4 / sizes**0.34 + 410.7 / (1e19 / 6 / sizes) ** 0.28)]
    assert exact.advice(1e19)["parameters"] == pytest.approx(searched, rel=0.01)
    noisy = [fit(chinchilla(0.01, seed=seed)) for seed in range(8)]
    intervals = [one.interval(lambda law: law.alpha) for one in noisy]
    assert all(high - low < 0.05 for low, high in intervals)
    assert sum(low < 0.34 < high for low, high in intervals) >= 6
    assert sum(one.advice(1e19)["low"] < searched < one.advice(1e19)["high"] for one in noisy) >= 6


@pytest.mark.parametrize("points", [chinchilla()[::3], chinchilla(sizes=(1e6, 1e7)), chinchilla(budgets=(1e8, 1e9))])
def test_too_few_points_are_refused(points):
    with pytest.raises(UserError, match="needs at least 7 runs, over 3 sizes and 3 token budgets"):
        fit(points)


def test_a_spike_is_told_from_noise():
    losses = 4 + 2 * np.exp(-np.arange(60) / 10) + 0.1 * np.random.default_rng(0).standard_normal(60)
    assert spikes([{"step": step, "loss": loss} for step, loss in enumerate(losses)]) == []
    assert spikes([{"step": step, "loss": loss + 2 * (step == 40)} for step, loss in enumerate(losses)]) == [40]


@pytest.mark.parametrize(("loss_after", "expected"), [(3.9, []), (4.5, [40])])
def test_a_spike_is_a_warning_only_if_the_validation_loss_rose_with_it(loss_after, expected):
    records = [{"step": step, "loss": 4.0 + 2 * (step == 40)} for step in range(60)]
    for step, loss in ((0, 6.0), (30, 4.0), (50, loss_after), (59, 3.8)):
        records[step]["val_loss"] = loss
    assert harmful_spikes(records) == expected


@pytest.mark.parametrize(
    ("bits", "exact", "commonest", "expected"),
    [(2.5, 0.6, 0.5, ["xz"]), (1.5, 0.5, 0.5, ["commonest"]), (1.5, 0.0, 0.0, []), (1.5, 0.0, 0.02, [])],
)
def test_a_score_that_a_baseline_reaches_is_a_warning(bits, exact, commonest, expected):
    tuned = {"bits_per_byte": 3.0, "exact_match": exact, "baselines": {"xz": 2.0, "commonest_answer": commonest}}
    tuned["chats_answered"] = 50
    run = Run("base", {}, scores={"pretrain": {"bits_per_byte": bits, "baselines": tuned["baselines"]}, "sft": tuned})
    assert re.findall("xz|commonest", " ".join(no_better_than_baselines(run))) == expected


def test_a_cell_that_a_spreadsheet_would_run_stays_text(tmp_path):
    rows = [{"=a": "=1+1", "b": " @x", "c": -1.5, "d": 'say "hi",\rthen go'}, {"c": 3, "b": "NA", "empty": None}]
    write_csv(table(rows), tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=a", "b", "c", "d"],
            ["'=1+1", "' @x", "-1.5", 'say "hi",\rthen go'],
            ["", "NA", "3", ""],
        ]


@pytest.mark.slow
def test_results_gives_the_scores_of_every_run_as_a_data_frame(project):
    with pytest.raises(UserError, match=r"has no eval/metrics\.json"):
        snakelm.results(project.folder)
    project.configure(experiments={"007": {"sft": {"steps": 2}}}).build()
    frame = snakelm.results(project.folder).set_index(["run", "model"])
    assert list(frame.index) == [(run, model) for run in ("base", "007") for model in ("pretrain", "sft")]
    scores = project.json("experiments/007/eval/metrics.json")["sft"]
    assert frame.loc[("007", "sft"), "chat_loss"] == scores["chat_loss"]
    assert frame.loc[("007", "sft"), "generation.unbalanced_share"] == scores["generation"]["unbalanced_share"]
    assert list(snakelm.results(project.results / "experiments" / "007").run) == ["007", "007"]

    with (project.results / "tables" / "stages.csv").open(newline="") as file:
        stages = [(row["Stage"], row["Run"], row["Jobs"], row["Steps"]) for row in csv.DictReader(file)]
    assert {("tokens", "", "2", ""), ("sft", "base", "1", "6"), ("sft", "007", "1", "2")} <= set(stages)


def test_without_include_text_no_private_text_is_in_the_report_the_tables_or_the_card(finished):
    write_jsonl(finished.folder / "chats.jsonl", [chat | {"answer": "SECRET"} for chat in questions(60)])
    finished.configure(eval={"prompts": ["SECRET prompt"]}, experiments={"a": {"eval": {"prompts": ["SECRET too"]}}})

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


@pytest.mark.slow
def test_chat_losses_compare_where_the_held_out_chats_are_the_same(finished):
    write_jsonl(finished.folder / "held.jsonl", questions(70)[60:])
    write_jsonl(finished.folder / "other.jsonl", questions(80)[70:])
    write_jsonl(finished.folder / "fewer.jsonl", questions(30))
    report = finished.results / "report.html"
    finished.configure(data={"chat_validation": "held.jsonl"}, experiments={"a": {"data": {"chats": "fewer.jsonl"}}})
    finished.build()
    assert "cannot be compared between the runs: chat loss" not in report.read_text()
    finished.configure(experiments={"a": {"data": {"chat_validation": "other.jsonl"}}}).build()
    assert "cannot be compared between the runs: chat loss" in report.read_text()


def test_the_comparison_recipe_gives_each_family_equal_flops(project):
    (project.folder / "my.yaml").write_text((ROOT / "config" / "compare.yaml").read_text())
    runs = project.plan().runs.values()
    flops = [run.setup.model.flops_per_token(SYNTHETIC_IDS, 128) * run.config.pretrain.steps for run in runs]
    assert max(flops) < 1.1 * min(flops)


@pytest.mark.slow
def test_tensorboard_gets_the_same_numbers(project):
    project.configure(pretrain={"tensorboard": True}).build("pretrain")
    events = EventAccumulator(str(project.results / "tensorboard" / "pretrain")).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == pytest.approx(
        {r["step"]: r["loss"] for r in project.metrics("pretrain")}
    )


@pytest.mark.slow
def test_snakemake_s_own_report_has_captions_and_categories(finished):
    finished.snakemake("--report", "snakemake.html")
    page = (finished.folder / "snakemake.html").read_text()
    assert all(words in page for words in ("Scores", "Training", "One row per run", "metrics.jsonl"))


@pytest.mark.slow
def test_a_sweep_s_report_works_in_a_browser_with_no_request_and_no_error(project):
    from playwright.sync_api import sync_playwright

    chromium = needs_program("chromium")
    sweep = {"model.width": [16, 32, 64], "pretrain.steps": [4, 8, 16], "seed": [0, 1]}
    project.configure(data={"chats": None}, sweep=sweep).build()
    address, problems = (project.results / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page = browser.new_page(viewport={"width": 380, "height": 700})
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, problems.append)
        page.goto(address)
        text = page.inner_text("body")
        assert (
            text.index("Of 18 runs, width-64_steps-16 is best")
            < text.index("Spread of seeds")
            < text.index("What to train")
        )
        assert re.search(r"It leads \S+ by [\d.]+ with [\d.]+ times the FLOPs", text)
        assert "<script>alert(1)</script>" in text
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        place = page.locator("#runs th").all_inner_texts().index("pretrain.steps") + 1
        for expected in (["4", "16"], ["16", "4"]):
            page.click(f"#runs th:nth-child({place})")
            assert page.locator(f"#runs td:nth-child({place})").all_inner_texts()[::17] == expected
    assert problems == []

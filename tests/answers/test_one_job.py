"""From labelled chats alone to a model, its test scores and its report."""

import html
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support
from transformers import pipeline

import snakelm
from pipeline.evaluation import evaluator
from pipeline.export.serving import write_served
from tests.answers.jobs import TOPICS, read_csv, requests, routing, write_csv
from tests.projects import Project, write_jsonl

pytestmark = pytest.mark.slow


def predictions_of(project):
    return list(map(json.loads, (project.results / "eval/predictions.jsonl").read_bytes().splitlines()))


@pytest.fixture
def copy(router, tmp_path):
    return Project(shutil.copytree(router.folder, tmp_path / "copy"))


def test_chats_alone_give_a_stock_model_that_does_the_job(router):
    scores = router.json("eval/metrics.json")["sft"]
    assert (scores["answered"], scores["chats_answered"]) == ("test", 80)
    assert min(scores["accuracy"], scores["baselines"]["tfidf"]) > 0.9
    text, label = requests()[0]
    stock = pipeline("text-generation", str(router.results / "sft/model"), device="cpu")
    chat = stock([{"role": "user", "content": text}], max_new_tokens=20, do_sample=False)[0]["generated_text"]
    assert chat[-1]["content"] == label
    manifest = router.json("sft/manifest.json")
    assert manifest["best_step"] == manifest["steps"]


def test_chat_and_ollama_decode_labels_greedily(router, tmp_path):
    folder = router.results / "sft/model"
    write_served(folder, tmp_path / "model.gguf", tmp_path / "Modelfile", "f16")
    assert "PARAMETER temperature 0.0" in (tmp_path / "Modelfile").read_text()

    def answers(*options):
        output = router.snakelm("chat", folder, *options, typed=b"invoice card parcel\n" * 40).output
        return {label for label in TOPICS if label in output}

    assert len(answers()) == 1 < len(answers("--temperature", "3"))


@pytest.mark.parametrize("job", ["router", "extractor"])
def test_pytorch_learns_from_the_teacher_and_the_tags_as_the_native_step_does(job, request, tmp_path):
    def losses(kernels):
        copy = Project(shutil.copytree(request.getfixturevalue(job).folder, tmp_path / kernels))
        copy.configure(sft={"kernels": kernels, "epochs": None, "steps": 6, "log_every": 1, "precision": "fp32"})
        assert copy.build("sft").json("sft/manifest.json")["kernels"] == kernels
        return [record[key] for record in copy.metrics("sft") for key in ("loss", "grad_norm")]

    assert losses("torch") == pytest.approx(losses("native"), rel=2e-3)


def test_test_chats_choose_nothing_and_their_scores_are_scikit_learn_s(router, copy):
    """Every third test label is made wrong, so that there is something to count."""
    labels = list(TOPICS)
    rows = [(text, labels[at % 2] if at % 3 == 0 else label) for at, (text, label) in enumerate(requests()[:80])]
    write_csv(copy.folder / "chat_test.csv", [("Message", "Team"), *rows])
    copy.build()
    assert copy.weights("sft") == router.weights("sft")
    assert copy.json("sft/model/config.json") == router.json("sft/model/config.json")

    found = predictions_of(copy)
    assert [(one["prompt"], one["reference"]) for one in found] == rows
    expected, predicted = ([one[key] for one in found] for key in ("reference", "prediction"))
    scores = copy.json("eval/metrics.json")["sft"]
    assert scores["accuracy"] == pytest.approx(accuracy_score(expected, predicted))
    assert scores["macro_f1"] == pytest.approx(f1_score(expected, predicted, average="macro"))
    confidence, is_right = (np.array([one[key] for one in found]) for key in ("confidence", "correct"))
    bins = np.digitize(confidence, np.arange(1, 10) / 10)
    gaps = [
        (bins == one).mean() * abs(confidence[bins == one].mean() - is_right[bins == one].mean()) for one in {*bins}
    ]
    assert scores["calibration_error"] == pytest.approx(sum(gaps))

    table = {row["Label"].lstrip("'"): row for row in read_csv(copy.results / "tables/labels.csv")}
    for label, *figures in zip(
        labels, *precision_recall_fscore_support(expected, predicted, labels=labels), strict=True
    ):
        assert [float(table[label][key]) for key in ("Precision", "Recall", "F1", "Count")] == pytest.approx(figures)
    written = read_csv(copy.results / "tables/predictions.csv")
    assert len(written) == 80
    assert not any(row["Prediction"].startswith("=") for row in written)
    page = html.unescape((copy.results / "report.html").read_text())
    worst = max((one for one in found if not one["correct"]), key=lambda one: one["confidence"])
    assert worst["prompt"] in page.partition("The most confident mistakes")[2]


def test_predict_gives_the_answers_and_confidences_of_evaluation(router, extractor):
    for project in (router, extractor):
        scored = predictions_of(project)
        found = snakelm.load(project.results / "sft/model").predict([one["prompt"] for one in scored])
        assert [one["prediction"] for one in found] == [one["prediction"] for one in scored]
        assert [one["confidence"] for one in found] == pytest.approx([one["confidence"] for one in scored], abs=2e-4)


def test_json_is_scored_by_field_whatever_the_order_of_its_keys(extractor):
    found = predictions_of(extractor)
    pairs = [(json.loads(one["reference"]), json.loads(one["prediction"])) for one in found]
    scores = extractor.json("eval/metrics.json")["sft"]
    assert scores["valid_json"] == 1
    assert 0 < scores["exact_match"] == pytest.approx(np.mean([expected == given for expected, given in pairs]))
    right = [expected[key] == given[key] for expected, given in pairs for key in expected]
    assert scores["field_f1"] == pytest.approx(np.mean(right))
    assert {row["Field"] for row in read_csv(extractor.results / "tables/fields.csv")} == {"name", "seats", "country"}


def test_a_test_prompt_is_kept_out_of_the_tokenizer_and_the_training(tmp_path):
    project = routing(tmp_path)
    secret = ("Zyxwvut " * 30, "billing")
    write_csv(tmp_path / "chats.csv", [("Message", "Team"), *requests()[80:], (secret[0].upper(), "billing")])
    write_csv(tmp_path / "chat_test.csv", [("Message", "Team"), secret])
    project.build("chats")
    assert "ZYX" not in (project.results / "chats/train.jsonl").read_text()
    assert "ZYX" not in (project.results / "tokenizer/tokenizer.json").read_text()


def test_a_weak_model_hears_that_the_baseline_wins_and_that_its_set_chose_the_weights(copy):
    copy.configure(data={"chat_test": None}, sft={"epochs": None, "steps": 1, "lr": 1e-6, "augment": False}).build()
    assert "The TF-IDF baseline has a better accuracy than the model" in copy.output
    assert "These chats also chose the weights" in (copy.results / "report.html").read_text()


def test_augmentation_can_be_turned_off_and_is_refused_for_free_text(router, copy):
    assert copy.configure(sft={"augment": False}).build("sft").weights("sft") != router.weights("sft")
    with pytest.raises(snakelm.UserError, match=r"sft\.augment: needs answers that are labels or JSON"):
        copy.configure(sft={"augment": True}, answers={"kind": "text"}).build("sft")


def test_rollouts_keep_to_declared_labels(copy, own_modules):
    write_jsonl(copy.folder / "problems.jsonl", [{"prompt": f"Odd one {n}", "answer": "billing"} for n in range(60)])
    (copy.folder / "labelled.py").write_text(f"def reward(prompt, answer):\n    return answer in {list(TOPICS)}\n")
    rl = {"reward": "labelled:reward", "steps": 2, "batch_size": 2, "temperature": 30.0, "log_every": 1}
    copy.configure(data={"problems": "problems.jsonl"}, answers={"kind": "label"}, rl=rl).build("rl")
    assert {record["reward"] for record in copy.metrics("rl")} == {1}


def test_a_starting_model_s_sample_and_the_whole_test_set_have_their_own_baselines_and_show_alike(
    copy, project, monkeypatch
):
    monkeypatch.setattr(evaluator, "UNTRAINED_SAMPLE", 7)
    start = project.configure(pretrain={"steps": 1}).build("pretrain").results / "pretrain/model"
    copy.configure(model={"size": None}, sft={"init": str(start), "epochs": 0.1}).build()
    scores = copy.json("eval/metrics.json")
    commonest = copy.json("eval/samples.json")["sft"]["commonest_answer"]
    references = [one["reference"] for one in predictions_of(copy)]
    assert scores["sft"]["baselines"]["commonest_answer"] == references.count(commonest) / len(references)
    assert round(7 * scores["start"]["baselines"]["commonest_answer"], 6) in range(8)
    shown = [[one["prompt"] for one in own["answers"]] for own in copy.json("eval/samples.json").values()]
    assert shown[0] == shown[1] and len(shown[0]) == 7

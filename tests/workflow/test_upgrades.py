"""Working directories that an earlier release really made, under today's code."""

import socket
import tarfile

import pytest

from tests.projects import ROOT, Project, edit

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("release", ["0.1.0"])]


def unpacked(release, name, folder):
    with tarfile.open(ROOT / "tests" / "formats" / f"release-{release}" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    (folder / ".snakemake").mkdir(exist_ok=True)
    (folder / ".snakemake" / "snakelm-owner").write_text(socket.gethostname())
    return Project(folder)


def test_keep_goes_on_to_the_report_without_training(release, tmp_path):
    project = unpacked(release, "finished", tmp_path)
    models = ("pretrain", "sft", "dpo", "experiments/slow/dpo")
    before = [project.weights(name) for name in models]
    scores = project.json("eval/metrics.json")
    result = project.configure(keep="dpo").snakemake()
    assert result.stages == {"evaluate", "report"}
    assert [project.weights(name) for name in models] == before
    assert project.json("eval/metrics.json")["dpo"]["chat_loss"] == pytest.approx(scores["dpo"]["chat_loss"], rel=1e-4)
    assert project.snakemake().idle
    project.snakelm("prune", "--yes")
    assert project.snakelm("verify").status == 0
    assert project.configure(dpo={"beta": 0.3}).snakemake("results/dpo/model").trained == {"dpo"}


def test_without_keep_it_says_what_it_will_retrain_and_how_to_avoid_that(release, tmp_path):
    project = unpacked(release, "finished", tmp_path)
    notices = project.snakemake("-n").output.partition("Job stats:")[0]
    assert f"snakelm {release} made its result" in notices
    assert " changed from " not in notices
    for stage in ("pretrain", "sft", "dpo"):
        assert (
            f"{stage}: will restart from step 0. Its settings and data are the same, so `--config keep={stage}`"
            in notices
        )
    assert not {"pretrain", "sft"} & project.snakemake("-n", "--config", "keep=sft").stages


@pytest.mark.parametrize(
    ("stage", "options"),
    [("pretrain", []), ("pretrain", ["--config", "keep=pretrain"]), ("sft", ["--config", "keep=sft"])],
)
def test_an_unfinished_run_resumes(release, tmp_path, stage, options):
    project = unpacked(release, f"killed-in-{stage}", tmp_path)
    result = project.snakemake(f"results/{stage}/model", *options)
    assert f"[{stage}] resuming from the checkpoint at step 50" in result.output
    assert result.trained == {stage}
    assert project.metrics(stage)[-1]["step"] == 150


def test_keep_knows_every_kind_of_run(release, tmp_path):
    """This folder has the job files and the manifests of many variants, and none of their outputs."""
    plan = unpacked(release, "variants", tmp_path).configure(keep="sft").plan()
    assert len(plan.runs) > 10
    assert [job.slot for run in plan.runs.values() for job in run.training.values() if not job.kept] == []


def test_keep_finds_a_run_whose_size_auto_left_the_vocabulary_alone(release, tmp_path):
    project = unpacked(release, "variants", tmp_path)
    for path in project.results.glob(".store/tokenizer/*/job.json"):
        path.write_text(path.read_text().replace('"vocab_size": 400', '"vocab_size": "auto"'))
    edit(project.folder / "my.yaml", "\ntokenizer:\n  vocab_size: 400", "")
    run = project.configure(keep="sft").plan().runs["auto"]
    assert all(job.kept for job in run.training.values())

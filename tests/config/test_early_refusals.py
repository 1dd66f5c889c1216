"""A mistake that the config alone reveals is reported before the first job starts."""

import pytest

from pipeline.errors import UserError

LATE_WARMUP = {"warmup": 20, "decay_fraction": 0.25}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"sft": LATE_WARMUP},
            r"my.yaml:\d+: sft.warmup: its 20 steps reach into the decay, which starts at step 4 of 6",
        ),
        ({"sft": LATE_WARMUP | {"tokens": 1000, "seq_len": 50}}, "starts at step 7 of 10"),
        ({"experiments": {"a": {"sft": LATE_WARMUP}}}, "in the experiment a: .*sft.warmup"),
        ({"sft": {"lora": {"targets": ["qproj"]}}}, "sft.lora.targets: .* Did you mean 'q_proj'"),
        ({"model": {"tie_embeddings": True}, "pretrain": {"count_init": True}}, "count_init: needs a new model"),
        ({"pretrain": {"induction_head": True}}, "induction_head: needs a new, untied model with a convolution"),
        ({"pretrain": {"induction_head": True, "count_init": False}}, "induction_head: builds on count_init"),
        ({"model": {"arch": "luna"}, "pretrain": {"count_init": True}}, "count_init: needs a new model"),
    ],
)
def test_a_run_that_would_fail_later_is_refused(project, changes, message):
    with pytest.raises(UserError, match=message):
        project.configure(**changes).plan()


def test_a_warmup_that_covers_a_run_without_a_set_decay_is_warned_of(project):
    assert project.configure(sft={"warmup": 20}).plan().warnings() == [
        "warning: sft.warmup covers all 6 steps, so the learning rate only rises"
    ]


@pytest.mark.slow
def test_a_warmup_is_shortened_where_the_length_depends_on_the_data(project, caplog):
    project.configure(sft=LATE_WARMUP | {"epochs": 0.2}).build("sft")
    schedule = project.json("sft/manifest.json")["resolved"]["schedule"]
    assert schedule["warmup"] == int(0.75 * schedule["steps"]) < 20
    assert "sft.warmup: 20 steps would reach into the decay" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        ({"tokenizer": {"kind": "bytes"}}, "model.gguf", "needs another tokenizer"),
        ({"model": {"arch": "moth", "size": "micro"}}, "tiny-agent", "trained with model.engram_boundaries: rows"),
    ],
)
def test_an_export_that_cannot_be_made_trains_nothing(project, changes, target, message):
    assert message in project.configure(**changes).snakemake(f"results/export/{target}", check=False).output
    assert not project.results.exists()

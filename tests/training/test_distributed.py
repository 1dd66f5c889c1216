"""Several processes on gloo, against one at the same global batch."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir

import psutil
import pytest
import torch
from safetensors.torch import load_file

from pipeline.errors import UserError
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from pipeline.store.publishing import publish
from tests.projects import ROOT, Project, pairs, wait_for, write_jsonl
from tests.rl.projects import with_problems
from tests.training.interruptions import untimed

STAGE = {"batch_size": 2, "grad_accum": 2, "log_every": 1, "eval_tokens": "all", "precision": "fp32"}
SPLIT = {name: {"grad_accum": 1} for name in ("pretrain", "sft", "dpo")}
CASES = {
    "ddp": {"data": {"preferences": "pairs.jsonl"}},
    "fsdp": {
        "sharding": "fsdp",
        "model": {"width": 66, "heads": 3, "intermediate_size": 65},
        "sft": {"optimizer": "adamw"},
    },
    "sinkhorn": {"model": {"arch": "moth", "size": "micro"}, "pretrain": {"optimizer": "muon_sinkhorn"}},
    "experts": {
        "model": {"arch": "chimera", "size": "micro", "layers": 3, "layer_pattern": "GD SK"},
        "pretrain": {"optimizer": "sgd"},
        "sft": {"optimizer": "sgd"},
    },
    "mezo-lora": {"pretrain": {"optimizer": "mezo"}, "sft": {"lora": True}},
}


def small(folder, **changes):
    """Chats differ in their target counts, and the last batch leaves one process without a row."""
    project = Project.create(folder)
    write_jsonl(folder / "pairs.jsonl", pairs(10))
    chats = {"chats": {"path": "chats.jsonl", "max_documents": 12}}
    lengths = {"pretrain": {"steps": 6}, "sft": {"epochs": 1.2}, "dpo": {"epochs": 1}}
    return project.configure(data=chats, **{name: STAGE | length for name, length in lengths.items()}).configure(
        **changes
    )


def figures(project):
    stages = [stage for stage in SPLIT if (project.results / stage).exists()]
    keys = ("loss", "val_loss", "grad_norm", "expert_load_max_over_mean")
    return {
        (stage, r["step"], key): r[key] for stage in stages for r in project.metrics(stage) for key in keys if key in r
    }


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_losses_of_one(tmp_path, case):
    one, two = small(tmp_path / "one", **CASES[case] | {"sharding": "ddp"}), small(tmp_path / "two", **CASES[case])
    expected = figures(one.build("dpo" if case == "ddp" else "sft"))
    plan = two.configure(processes=2, **SPLIT).build("tokens").build("chats").plan()
    assert [job.key for job in plan.main.training.values()] == [job.key for job in one.plan().main.training.values()]
    if case == "ddp":  # Its reference comes between two training jobs, so Snakemake runs them.
        assert two.snakemake("results/dpo/model", "--cores", "2").output.count("[pretrain] finished in") == 1
        assert two.entry("pretrain").log.read_text().count("step 6/6") == 1
    else:
        with chdir(two.folder):
            for job in plan.main.training.values():
                job.write(Entry.of(STORE, job).job_file)
            files = [str(Entry.of(STORE, job).job_file) for job in plan.main.training.values()]
            torchrun = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                "--nproc-per-node=2",
            ]
            subprocess.run(
                [*torchrun, ROOT / "tests/training/distributed_worker.py", *files],
                check=True,
                env=os.environ | {"PYTHONPATH": str(ROOT)},
            )
            for stage in plan.main.training:
                publish(plan.publications[stage], STORE)
    assert two.json("sft/manifest.json")["processes"] == 2
    assert figures(two) == pytest.approx(expected, abs=1e-4, rel=2e-3 if case == "mezo-lora" else 1e-4)
    file = "adapter_model.safetensors" if case == "mezo-lora" else "model.safetensors"
    weights = [load_file(project.results / "sft" / "ckpt_100" / file) for project in (one, two)]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"sharding": "ddp"}, {"sharding": "fsdp", "rl": {"kl": 0.1}}])
def test_two_processes_sample_and_learn_what_one_does(tmp_path, keys):
    """The last batch leaves one of them without a prompt, and so do the two held-out problems."""
    project = with_problems(small(tmp_path), 10, epochs=1, steps=None, optimizer="sgd", lr=0.3, **STAGE)
    project.configure(rl=keys.get("rl", {})).build("rl")
    one = project.metrics("rl")
    shutil.rmtree(project.entry("rl").folder)
    project.configure(processes=2, rl={"grad_accum": 1}, **SPLIT).configure(**keys)
    project.snakemake("results/rl/model", "--cores", "2")
    assert project.json("rl/manifest.json")["processes"] == 2
    for found, expected in zip(untimed(project.metrics("rl")), untimed(one), strict=True):
        assert found == pytest.approx(expected, abs=1e-4, rel=1e-3)


@pytest.mark.slow
def test_processes_share_out_muon_and_fsdp_sends_bf16_once_a_step():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = subprocess.check_output(
        [*torchrun, "--nproc-per-node=2", "-m", "tests.training.distributed_traffic"], cwd=ROOT
    )
    one, ddp, fsdp = json.loads(output.splitlines()[-1]).values()
    assert (one["matrices"], ddp["matrices"], fsdp["matrices"]) == (14, 7, 7)
    # Two blocks and the rest, over four micro-batches.
    assert fsdp["calls"] == {f"_{name}_base_.default torch.bfloat16": 3 for name in ("allgather", "reduce_scatter")}
    for name in ("loss", "grad_norm"):
        assert [ddp[name], fsdp[name]] == pytest.approx([one[name]] * 2, rel=0.02)


@pytest.mark.slow
def test_two_launchers_stand_in_for_two_nodes(tmp_path):
    srun = tmp_path / "bin" / "srun"
    srun.parent.mkdir()
    srun.write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/options\nwhile [ "${{1#--}}" != "$1" ]; do shift; done\n'
        'SLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n'
    )
    srun.chmod(0o755)
    one, two = (
        small(tmp_path / "one").build("pretrain"),
        small(tmp_path / "two", nodes=2, **SPLIT).build("tokens").build("chats"),
    )
    outside = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
    assert "need a Slurm allocation" in two.snakemake("results/pretrain/model", check=False, env=outside).output
    allocation = {"PATH": f"{srun.parent}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "MASTER_ADDR": "127.0.0.1"}
    two.snakemake("results/pretrain/model", env=outside | allocation)
    assert (tmp_path / "options").read_text().startswith("--nodes=2 --ntasks=2 --ntasks-per-node=1 --kill-on-bad-exit")
    assert figures(two) == pytest.approx(figures(one), abs=1e-4)


@pytest.mark.slow
def test_two_processes_save_on_a_signal_fail_when_one_dies_and_resume_in_one_process(tmp_path):
    long = {"pretrain": {"steps": 300, "eval_every": 300, "optimizer": "sgd"}}
    one, two = (
        small(tmp_path / "one", **long).build("pretrain"),
        small(tmp_path / "two", **long).build("tokens").build("chats"),
    )

    def interrupt(step, action):
        def reached():
            return any(
                f'"step": {step},' in path.read_text()
                for path in two.results.glob(".store/pretrain/*/work/metrics.jsonl")
            )

        options = {"cwd": two.folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with psutil.Popen(two.command("results/pretrain/model"), **options) as run:
            wait_for(lambda: reached() or run.poll() is not None)
            action(run)
            output = run.communicate(timeout=120)[0]
        assert run.returncode, output
        return output

    def kill_one(run):
        next(child for child in run.children(recursive=True) if child.environ().get("RANK") == "1").kill()

    two.configure(processes=2, sharding="fsdp", **SPLIT)
    assert "and saved step" in interrupt(5, lambda run: run.send_signal(signal.SIGTERM))
    two.configure(sharding="ddp")
    assert "resuming from the checkpoint" in interrupt(100, kill_one)
    two.configure(processes=1, pretrain={"grad_accum": 2}).build("pretrain")
    assert figures(two) == pytest.approx(figures(one), abs=1e-4, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"processes": 1}, "splits a model over several processes"),
        ({"model": {"arch": "chimera"}}, "fsdp cannot split chimera"),
        ({"pretrain": {"optimizer": "muon_sinkhorn"}}, "fsdp works with muon, adamw and sgd"),
        ({"device": "cuda:0"}, "cannot share 'cuda:0'"),
    ],
)
def test_an_unsupported_combination_is_refused_before_any_job(project, changes, message):
    with pytest.raises(UserError, match=message):
        project.configure(processes=2, sharding="fsdp").configure(**changes).plan()

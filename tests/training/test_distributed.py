"""Several processes on gloo, against one at the same global batch."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from pipeline.errors import UserError
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from tests.projects import ROOT, Project, pairs, wait_for, write_jsonl
from tests.rl.projects import with_problems
from tests.training.interruptions import untimed

STAGE = {"batch_size": 2, "grad_accum": 2, "log_every": 1, "eval_tokens": "all", "precision": "fp32"}
SAME_GLOBAL_BATCH = {name: {"grad_accum": 1} for name in ("pretrain", "sft", "dpo", "rl")}
"""With this, two processes have the global batch that one has with `STAGE`."""
BOTH = ["pretrain", "sft"]
# The stages that two processes run, and the changes to the config.
CASES = {
    "ddp": (BOTH, {}),
    "fsdp": (
        BOTH,
        {"model": {"width": 66, "heads": 3, "intermediate_size": 65}, "sft": {"optimizer": "adamw"}},
    ),
    "sinkhorn": (BOTH, {"model": {"arch": "moth", "size": "micro"}, "pretrain": {"optimizer": "muon_sinkhorn"}}),
    "experts": (
        BOTH,
        {
            "model": {"arch": "chimera", "size": "micro", "layers": 3, "layer_pattern": "GD SK"},
            "pretrain": {"optimizer": "sgd"},
            "sft": {"optimizer": "sgd"},
        },
    ),
    "mezo-lora": (BOTH, {"pretrain": {"optimizer": "mezo"}, "sft": {"lora": True}}),
    "dpo": (["dpo"], {"data": {"preferences": "pairs.jsonl"}}),
    "rl": (["rl"], {}),
    "rl-fsdp": (["rl"], {"rl": {"kl": 0.1}}),
}


def small(folder, **changes):
    """Chats differ in their target counts, and the last batch leaves one process without a row."""
    project = Project.create(folder)
    write_jsonl(folder / "pairs.jsonl", pairs(10))
    chats = {"chats": {"path": "chats.jsonl", "max_documents": 12}}
    lengths = {"pretrain": {"steps": 6}, "sft": {"epochs": 1.2}, "dpo": {"epochs": 1}}
    project.configure(data=chats, **{name: STAGE | length for name, length in lengths.items()})
    return project.configure(**changes)


def in_two_processes(project, **changes):
    config = yaml.safe_load((project.folder / "my.yaml").read_text())
    return project.configure(**{name: keys for name, keys in SAME_GLOBAL_BATCH.items() if name in config}, **changes)


def logged_numbers(project, stages):
    keys = ("loss", "val_loss", "grad_norm", "expert_load_max_over_mean")
    records = [(stage, record) for stage in stages for record in project.metrics(stage)]
    return {(stage, record["step"], key): record[key] for stage, record in records for key in keys if key in record}


def train_every_case(folder):
    """Leaves the projects `CASE/one` and `CASE/two`. One torchrun trains them all, as it takes long to start."""
    job_files = []
    for case, (stages, changes) in CASES.items():
        one = small(folder / case / "one")
        if stages == ["rl"]:
            with_problems(one, 10, epochs=1, steps=None, optimizer="sgd", lr=0.3, **STAGE)
        one.configure(**changes).prepare(stages[0]).build("chats")
        two = Project(shutil.copytree(one.folder, folder / case / "two"))
        one.build(stages[-1])
        in_two_processes(two, processes=2, sharding="fsdp" if "fsdp" in case else "ddp")
        jobs = two.plan().slots
        for stage in stages:
            job_files.append(Entry.of(two.folder / STORE, jobs[stage]).job_file)
            jobs[stage].write(job_files[-1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    worker = ["--nproc-per-node=2", "-m", "tests.training.distributed_worker", folder / "traffic.json", *job_files]
    subprocess.run([*torchrun, *worker], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})


@pytest.fixture(scope="module")
def trained(once):
    return once("distributed", train_every_case)


def one_and_two(trained, case):
    """The case's projects. The second has its results published, and none of them came from this process."""
    last_stage = CASES[case][0][-1]
    two = Project(trained / case / "two").build(last_stage)
    assert two.computed == set()
    assert two.json(f"{last_stage}/manifest.json")["processes"] == 2
    return Project(trained / case / "one"), two


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("rl")])
def test_two_processes_give_the_losses_of_one(trained, case):
    stages = CASES[case][0]
    one, two = one_and_two(trained, case)
    for stage in stages:
        assert two.json(f"{stage}/manifest.json")["key"] == one.json(f"{stage}/manifest.json")["key"]
    tolerance = 2e-3 if case == "mezo-lora" else 1e-4
    assert logged_numbers(two, stages) == pytest.approx(logged_numbers(one, stages), abs=1e-4, rel=tolerance)
    file = "adapter_model.safetensors" if case == "mezo-lora" else "model.safetensors"
    weights = [load_file(project.results / stages[-1] / "ckpt_100" / file) for project in (one, two)]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["rl", "rl-fsdp"])
def test_two_processes_sample_and_learn_what_one_does(trained, case):
    """The last batch leaves one process without a prompt, and so do the two held-out problems."""
    one, two = one_and_two(trained, case)
    for found, expected in zip(untimed(two.metrics("rl")), untimed(one.metrics("rl")), strict=True):
        assert found == pytest.approx(expected, abs=1e-4, rel=1e-3)


@pytest.mark.slow
def test_processes_divide_muon_s_matrices_and_fsdp_sends_bf16_once_a_step(trained):
    one, ddp, fsdp = json.loads((trained / "traffic.json").read_text()).values()
    assert (one["matrices"], ddp["matrices"], fsdp["matrices"]) == (14, 7, 7)
    # One call for each of two blocks and one for the other weights, although there are four micro-batches.
    assert fsdp["calls"] == {f"_{name}_base_.default torch.bfloat16": 3 for name in ("allgather", "reduce_scatter")}
    for name in ("loss", "grad_norm"):
        assert [ddp[name], fsdp[name]] == pytest.approx([one[name]] * 2, rel=0.02)


@pytest.mark.end_to_end
def test_two_launchers_stand_in_for_two_nodes(tmp_path):
    srun = tmp_path / "bin" / "srun"
    srun.parent.mkdir()
    srun.write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/options\nwhile [ "${{1#--}}" != "$1" ]; do shift; done\n'
        'SLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n'
    )
    srun.chmod(0o755)
    one = small(tmp_path / "one").build("pretrain")
    two = in_two_processes(small(tmp_path / "two"), nodes=2).build("tokens")
    outside = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
    assert "needs a Slurm allocation" in two.snakemake("results/pretrain/model", check=False, env=outside).output
    allocation = {"PATH": f"{srun.parent}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "MASTER_ADDR": "127.0.0.1"}
    output = two.snakemake("results/pretrain/model", env=outside | allocation).output
    assert output.count("[pretrain] finished in") == 1
    assert two.entry("pretrain").log.read_text().count("step 6/6") == 1
    assert (tmp_path / "options").read_text().startswith("--nodes=2 --ntasks=2 --ntasks-per-node=1 --kill-on-bad-exit")
    assert logged_numbers(two, ["pretrain"]) == pytest.approx(logged_numbers(one, ["pretrain"]), abs=1e-4)


@pytest.mark.end_to_end
def test_two_processes_save_on_a_signal_fail_when_one_dies_and_resume_in_one_process(tmp_path):
    long = {"pretrain": {"steps": 300, "eval_every": 300, "optimizer": "sgd"}}
    one = small(tmp_path / "one", **long).build("pretrain")
    two = small(tmp_path / "two", **long).build("tokens")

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

    in_two_processes(two, processes=2, sharding="fsdp")
    assert "and saved step" in interrupt(5, lambda run: run.send_signal(signal.SIGTERM))
    two.configure(sharding="ddp")
    assert "resuming from the checkpoint" in interrupt(100, kill_one)
    two.configure(processes=1, pretrain={"grad_accum": 2}).build("pretrain")
    assert logged_numbers(two, ["pretrain"]) == pytest.approx(logged_numbers(one, ["pretrain"]), abs=1e-4, rel=1e-4)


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

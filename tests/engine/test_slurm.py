"""What a job asks of a cluster, and training on a real Slurm."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from pipeline.engine.snakemake import cluster
from tests.engine.slurm import beside_slurm
from tests.projects import ROOT, Project

PROFILE = ["--profile", str(ROOT / "profiles" / "slurm"), "--slurm-status-command", "squeue"]
PROFILE += ["--slurm-init-seconds-before-status-checks", "1", "--seconds-between-status-checks", "1"]


def submitted(project, target):
    """The options of the first call of `sbatch`, which a stand-in records and refuses."""
    folder = project.folder / "bin"
    folder.mkdir(exist_ok=True)
    record = f'{sys.executable} -c "import json, sys; print(json.dumps(sys.argv[1:]))" "$@" >> {folder}/calls; exit 1'
    scripts = {
        "sbatch": record,
        "sinfo": "echo gpu:8",
        "sacctmgr": "echo lab",
        "sshare": "echo lab",
        "squeue": ":",
        "sacct": ":",
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "calls").unlink(missing_ok=True)
    path = {"PATH": f"{folder}:{os.environ['PATH']}"}
    output = project.snakemake(target, *PROFILE, check=False, env=os.environ | path).output
    assert (folder / "calls").exists(), output
    calls = [json.loads(line) for line in (folder / "calls").read_text().splitlines()]
    return [" ".join(word for word in call if not word.startswith("--wrap")) + " " for call in calls]


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "nodes"), [(2, 1), (4, 2)])
def test_training_asks_for_its_gpus_per_node_and_for_one_launcher_on_each(project, processes, nodes):
    where = {"account": "lab", "partition": "small", "gpu_partition": "big", "max_minutes": 90}
    project.configure(device="auto", processes=processes, nodes=nodes, cluster=where).build("tokens", "chats")
    first, *retries = submitted(project, "results/pretrain/model")
    expected = (
        f"-A lab|-p big|--gres=gpu:{processes}|--nodes={nodes}|--ntasks-per-node=1|--cpus-per-task={4 * processes}"
    )
    assert [option for option in [*expected.split("|"), "--signal=USR1@120"] if f" {option} " not in first] == []
    assert not any(option in first for option in ("--ntasks=", "--ntasks-per-gpu", "--gpus"))
    for option in ("--mem", "-t"):
        asked = [int(call.partition(f" {option} ")[2].split()[0]) for call in (first, *retries)]
        assert asked == pytest.approx([asked[0], 1.5 * asked[0], 2.25 * asked[0]], abs=3)


def test_requests_follow_the_model_and_the_data(project, monkeypatch):
    monkeypatch.chdir(project.folder)

    def asked(stage, **changes):
        plan = project.configure(**changes).plan()
        return cluster.request(plan, plan.slots[stage], 1, on_slurm=True)

    small, large = asked("pretrain"), asked("pretrain", model={"size": "103m"}, pretrain={"steps": 10**6})
    assert (large["mem_mb"] > small["mem_mb"] + 2000, small["runtime"] < 20, large["runtime"]) == (True, True, 240)
    assert "gres" not in large
    shard = asked("clean 0", device="cuda")
    os.truncate(project.folder / "corpus" / "a.jsonl", 200 * 10**6)
    assert asked("clean 0")["runtime"] > shard["runtime"]
    assert ("gres" in shard, asked("evaluate")["gres"]) == (False, "gpu:1")
    one = asked("benchmark sft", eval={"tasks": "hellaswag"})["runtime"]
    many = asked("benchmark sft", eval={"tasks": ["hellaswag", "mmlu", "gsm8k"], "shots": 5})["runtime"]
    assert asked("benchmark sft", eval={"task_limit": 10})["runtime"] < one < many - 20


@pytest.mark.slow
def test_another_cluster_s_executor_is_asked_for_a_time_a_gpu_and_a_few_threads(project):
    submit = project.folder / "submit"
    submit.write_text('#!/bin/sh\ngrep "^# properties" "$1" >> asked; exit 1\n')
    submit.chmod(0o755)
    project.configure(device="cuda").build("tokens", "chats")
    executor = ["--executor", "cluster-generic", "--cluster-generic-submit-cmd", str(submit), "--jobs", "1"]
    output = project.snakemake("results/pretrain/model", *executor, "--cores", "128", check=False).output
    assert (project.folder / "asked").exists(), output
    asked = json.loads((project.folder / "asked").read_text().partition("=")[2])
    assert (asked["threads"], asked["resources"]["gpus"]) == (4, 1)
    assert 10 <= asked["resources"]["runtime"] < 20


@pytest.mark.end_to_end
def test_a_real_slurm_trains_through_a_warning_and_a_cancelled_job(tmp_path):
    """Each job on Slurm starts Snakemake twice, so of the data stages only the one before `replan` goes there.

    The test of the cluster guide also runs the evaluation there.
    """
    slurm = beside_slurm()
    changes = {"device": "auto", "cluster": {"cpus_per_process": 1}, "data": {"text": "corpus/a.jsonl"}}
    changes["pretrain"] = {"steps": 1000, "checkpoint_every": 100, "eval_every": 500, "log_every": 20}
    local, project = (Project.create(tmp_path / name).configure(**changes) for name in ("local", "slurm"))
    project.build("tokens", "chats")
    shutil.rmtree(project.results / ".store" / "scan")
    command = project.command("results/pretrain/model", *PROFILE, "--slurm-no-account", "--slurm-keep-successful-logs")
    script = f"""
        {shlex.join(command)} & run=$!
        reached() {{ grep -qs "step.: $1," results/.store/pretrain/*/work/metrics.jsonl; }}
        reach() {{ until reached $1; do kill -0 $run || exit 1; sleep 0.05; done; }}
        reach 20; scancel --signal=USR1 $(squeue --noheader --format=%i)
        reach 320; scancel $(squeue --noheader --format=%i)
        wait $run
    """
    project._call([*slurm, "bash", "-c", script], check=True, timeout=900)
    logs = "".join(
        path.read_text() for path in sorted(project.folder.glob(".snakemake/slurm_logs/rule_pretrain/*/*.log"))
    )
    assert logs.count("the job goes back into the queue") == 1
    resumed = sorted(map(int, re.findall(r"resuming from the checkpoint at step (\d+)", logs)))
    assert f"stopped by SIGUSR1, and saved step {resumed[0]}." in logs
    assert 20 <= resumed[0] < 300 <= resumed[1] < 1000
    submitted_rules = {path.name for path in project.folder.glob(".snakemake/slurm_logs/*")}
    assert submitted_rules == {"rule_scan", "rule_pretrain"}
    assert project.weights("pretrain") == local.build("pretrain").weights("pretrain")

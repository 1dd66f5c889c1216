"""Runs that are stopped, killed or out of disk space, through the real commands."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from benchmarks import kill_resume

pytestmark = pytest.mark.slow
TARGET = "results/pretrain/model"


@pytest.mark.end_to_end
def test_saving_on_a_signal_and_resuming_through_the_real_commands(finished):
    finished.configure(pretrain={"steps": 100_000})
    snakelm_run = [sys.executable, "-m", "pipeline.cli", "run", TARGET, "-p", "--cores", "1", "--configfile", "my.yaml"]
    saved = None
    for command, send, number in (
        (snakelm_run, os.kill, signal.SIGUSR1),
        (finished.command(TARGET), os.kill, signal.SIGTERM),
        (finished.command(TARGET, "-p"), os.killpg, signal.SIGINT),
    ):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        with subprocess.Popen(command, cwd=finished.folder, **options) as process:
            try:
                started = f"resuming from the checkpoint at step {saved}\n" if saved else "step 0/"
                first = next(line for line in process.stdout if "resuming" in line or "[pretrain] step" in line)
                assert started in first
                time.sleep(0.2)
                send(process.pid, number)
                output = process.communicate(timeout=120)[0]
            finally:
                kill_resume.kill(process)
        assert process.returncode != 0
        step = int(output.partition(f"stopped by {number.name}, and saved step ")[2].partition(".")[0])
        assert step > (saved or 0)
        saved = step
    log = (finished.entry("pretrain").work / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in log] == list(range(0, saved + 1, 5))


@pytest.mark.end_to_end
def test_a_full_disk_is_named_the_previous_model_stays_and_the_run_can_be_repeated(finished):
    def small_disk():
        """Room for a model, but not for a checkpoint."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    expected = finished.weights("pretrain")
    finished.configure(pretrain={"checkpoint_every": 5, "snapshots": [0.5, 1]})  # A new key, and the same weights.
    result = finished.snakemake(TARGET, check=False, preexec_fn=small_disk)
    assert result.status != 0
    assert "snakelm: error: the disk is full" in result.output
    assert finished.weights("pretrain") == expected
    assert finished.snakelm("verify").status == 0
    assert finished.build("pretrain").computed == {"pretrain"}
    assert finished.weights("pretrain") == expected


def test_a_lock_of_unknown_owner_names_the_command_that_clears_it(finished):
    (finished.folder / ".snakemake" / "locks").mkdir(exist_ok=True)
    (finished.folder / ".snakemake" / "locks" / "0.output.lock").write_text("results/report.html\n")
    (finished.folder / ".snakemake" / "snakelm-owner").write_text("another-host")
    result = finished.snakemake(check=False)
    assert result.status != 0
    command = result.output.partition("clear it with: ")[2].partition("\n")[0]
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, capture_output=True, env=os.environ | {"PATH": path})
    assert finished.snakemake().idle


@pytest.mark.end_to_end
def test_runs_killed_at_random_moments_end_with_the_same_weights(tmp_path):
    """With this seed, one kill falls in pretraining and one in a save of fine-tuning."""
    outcome = kill_resume.trial(tmp_path, kills=2, seed=1, cores=1)
    assert outcome.identical
    assert outcome.kills == 2
    assert outcome.resumes > 0


def test_a_disk_that_has_no_room_for_snakemake_s_own_log_gives_no_traceback(project):
    def tiny_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    project.dry_run()
    result = project.snakemake(TARGET, check=False, preexec_fn=tiny_disk)
    assert result.status != 0
    assert "the disk is full" in result.output
    assert "Traceback" not in result.output


def test_a_job_that_leaves_without_python_s_exit_handlers_says_that_it_ended(project):
    """The download stages exit that way. The terminal would otherwise show them as running until the run ends."""
    job = next(job for job in project.plan().slots.values() if job.stage == "ingest")
    job.write(project.folder / "job.json")
    script = "import os; from pipeline.stages.data.ingest import STAGE, main; os._exit(main(STAGE))"
    result = project.python(script, "job.json", SNAKELM_EVENTS=job.key)
    assert '"kind": "ended"' in result.output

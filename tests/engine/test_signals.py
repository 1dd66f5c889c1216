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


def test_a_full_disk_is_named_and_the_same_command_goes_on(finished):
    def small_disk():
        """Over the size of a model, and under that of a checkpoint."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    expected = finished.weights("pretrain")
    finished.configure(pretrain={"checkpoint_every": 5})
    for marker in finished.results.glob(".store/pretrain/*/manifest.json"):
        marker.unlink()
    result = finished.snakemake(TARGET, check=False, preexec_fn=small_disk)
    assert result.status != 0
    assert "snakelm: error: the disk is full" in result.output
    assert finished.weights("pretrain") == expected
    assert finished.snakemake(TARGET).trained == {"pretrain"}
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


def test_runs_killed_at_random_moments_end_with_the_same_weights(tmp_path):
    outcome = kill_resume.trial(tmp_path, kills=4, seed=0, cores=1)
    assert outcome.identical
    assert outcome.kills == 4
    assert outcome.resumes > 0


def test_a_user_s_mistake_is_not_retried(project):
    (project.folder / "chats.jsonl").write_text('{"nothing": "that a chat has"}\n')
    result = project.snakemake("results/chats/manifest.json", "--retries", "2", check=False)
    assert "snakelm: error: chats.jsonl" in result.output
    assert "Trying to restart" not in result.log


def test_a_disk_that_has_no_room_for_snakemake_s_own_log_gives_no_traceback(project):
    def tiny_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    project.snakemake("-n")
    result = project.snakemake(TARGET, check=False, preexec_fn=tiny_disk)
    assert result.status != 0
    assert "the disk is full" in result.output
    assert "Traceback" not in result.output


def test_a_job_that_leaves_without_python_s_exit_handlers_says_that_it_ended(project):
    """The downloads do, and would else be shown at work until the run's end."""
    job = next(job for job in project.plan().slots.values() if job.stage == "ingest")
    job.write(project.folder / "job.json")
    script = "import os; from pipeline.stages.data.ingest import STAGE, main; os._exit(main(STAGE))"
    command = [sys.executable, "-c", script, "job.json"]
    result = project._call(command, check=True, env=os.environ | {"SNAKELM_EVENTS": job.key})
    assert '"kind": "ended"' in result.output

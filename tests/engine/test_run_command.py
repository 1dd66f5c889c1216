import os

import pytest

from pipeline.engine.snakemake import projects
from tests.projects import ROOT

SLURM = str(ROOT / "profiles" / "slurm")


@pytest.mark.parametrize(("options", "capped"), [([], True), (["-e", "local"], True), (["--profile", SLURM], False)])
def test_snakelm_run_gives_this_machines_cores_only_to_a_local_run(monkeypatch, options, capped):
    commands = []
    monkeypatch.setattr("os.execv", lambda program, command: commands.append(command))
    monkeypatch.setattr("os.environ", dict(os.environ))
    projects.run(options)
    assert ("--cores" in commands[0]) == capped

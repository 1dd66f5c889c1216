"""What a test needs to use the one-node Slurm of `slurm.sh`."""

import subprocess
from pathlib import Path

import pytest

from tests.projects import needs_program

WITHOUT_ACCOUNTING = """
slurm-no-account: true
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 1
seconds-between-status-checks: 1
"""
"""Lines for a profile. That Slurm has no database, and its jobs end within seconds."""


def beside_slurm():
    """The prefix that runs a command beside the Slurm. The test is skipped where that cannot start."""
    needs_program("slurmctld", "slurmd", "munged", "sbatch", "unshare")
    if subprocess.run(["unshare", "--mount", "--pid", "--fork", "true"], check=False).returncode:
        pytest.skip("the test's own Slurm needs root, for namespaces of its own")
    return [Path(__file__).with_name("slurm.sh")]

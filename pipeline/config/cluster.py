"""Settings under `cluster:`. None of them enters a key."""

from pydantic import Field, PositiveInt

from pipeline.config.base import Settings

KEYED = False


class ClusterSettings(Settings):
    """What jobs ask Slurm for."""

    account: str | None = None
    """The account of every job."""
    partition: str | None = None
    """The partition of every job. By default Slurm's."""
    gpu_partition: str | None = None
    """The partition of jobs that need GPUs, if it differs from `partition`."""
    gpu_type: str | None = Field(None, pattern=r"^[\w.]+$")
    """The kind of GPU to request, such as a100, if the partition has several."""
    cpus_per_process: PositiveInt = 4
    """CPUs for each training or evaluating process."""
    max_minutes: PositiveInt = 240
    """The longest time limit that a job requests. Longer training resumes in further jobs."""
    warning_seconds: int = Field(120, ge=10, le=65_535)
    """A training job saves a checkpoint and stops this many seconds before its time limit."""

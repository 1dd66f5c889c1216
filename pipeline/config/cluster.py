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
    """The partition of the jobs that take GPUs, if that is another."""
    gpu_type: str | None = Field(None, pattern=r"^[\w.]+$")
    """Such as a100, where a partition has several kinds."""
    cpus_per_process: PositiveInt = 4
    """CPUs for each training or evaluating process."""
    max_minutes: PositiveInt = 240
    """The longest time that a job asks for. Longer training goes on in further jobs."""
    warning_seconds: int = Field(120, ge=10, le=65_535)
    """So long before its time limit, a training job saves and ends."""

# snakemake --profile profiles/slurm. The account and the partitions go under `cluster:` in your own config.
# profiles/default is loaded too, and wins where both set a key. docs/hardware.md has the rest.

executor: slurm
jobs: 100
# The login node runs only downloads, publishing and the report.
local-cores: 2
# A file that a compute node wrote can take a while to appear on the login node.
latency-wait: 60
# The plugin waits for Slurm to requeue a job that was pre-empted.
slurm-requeue: true
# For a job that was killed or cancelled. One that nears its time limit requeues itself, as often as it takes.
retries: 2

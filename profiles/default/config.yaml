# Loaded for every run. It overrides --profile key by key, so it must set no key that another profile sets.

# A result's identity is in its path, so Snakemake's records of code and parameters are not needed.
rerun-triggers: mtime
# A stage that was killed goes on from its checkpoint.
rerun-incomplete: true
# The default scheduler starts a solver for every decision.
scheduler: greedy
# Snakemake's reasons are lists of keyed paths. snakelm names the setting, file or module instead.
quiet: [reason, host]

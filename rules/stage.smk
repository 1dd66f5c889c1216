rule stage:
    """The template of every stage's rule, which adds its inputs and sets the wildcard `stage` to its own name.

    `key` is the hash of a job's settings, inputs and code. The adapter looks the job up by it.
    """
    output:
        "results/.store/{stage}/{key,[0-9a-f]+}/done",
    log:
        "results/.store/{stage}/{key}/stage.log",
    wildcard_constraints:
        stage="(?!)",  # Matches nothing, so the template itself never runs.
    priority: adapter.priority
    conda:
        adapter.environment
    threads: adapter.threads
    resources:
        **adapter.resources(),
    params:
        command=adapter.command,
    shell:
        "{params.command}"


checkpoint made_sources:
    """Waits for the sources that rules of your own make, since a job's key holds their bytes."""
    input:
        adapter.made_sources,
    output:
        ".snakemake/snakelm/sources-made",
    log:
        ".snakemake/snakelm/logs/made_sources.log",
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    shell:
        "touch {output}"


checkpoint replan:
    """Waits for `scan`, since the key of `clean` holds what that found. The remaining jobs are then planned again."""
    input:
        adapter.searches,
    output:
        ".snakemake/snakelm/searched/{searches}",
    log:
        ".snakemake/snakelm/logs/replan-{searches}.log",
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    shell:
        "touch {output}"

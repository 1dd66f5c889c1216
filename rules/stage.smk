rule stage:
    """What the rules of all stages share. Each adds its edges, and narrows `stage` to its own name."""
    output:
        "results/.store/{stage}/{key,[0-9a-f]+}/done",
    log:
        "results/.store/{stage}/{key}/stage.log",
    wildcard_constraints:
        stage="(?!)",
    priority: wiring.priority
    conda:
        wiring.environment
    threads: wiring.threads
    resources:
        **wiring.resources(),
    params:
        command=wiring.command,
    shell:
        "{params.command}"


checkpoint made_sources:
    """Waits for the sources that rules of your own make, since a job's key holds their bytes."""
    input:
        wiring.made_sources,
    output:
        ".snakemake/snakelm/sources-made",
    log:
        ".snakemake/snakelm/logs/made_sources.log",
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    shell:
        "touch {output}"

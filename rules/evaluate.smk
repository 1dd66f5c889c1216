rule evaluate:
    """Score and sample the models."""
    input:
        wiring.inputs,
    output:
        "results/.store/evaluate/{key}/done",
    log:
        "results/.store/evaluate/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: ALL_CORES
    resources:
        mem_mb=4000,
    params:
        run=wiring.run("evaluate", conda=USE_CONDA),
    shell:
        "{params.run} results/.store/evaluate/{wildcards.key}/job.json --threads {threads}"


rule report:
    """Write the HTML report."""
    input:
        wiring.inputs,
    output:
        "results/.store/report/{key}/done",
    log:
        "results/.store/report/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        mem_mb=1000,
    params:
        run=wiring.run("report", conda=USE_CONDA),
    shell:
        "{params.run} results/.store/report/{wildcards.key}/job.json --threads {threads}"

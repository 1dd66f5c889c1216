rule benchmark:
    """Score one model on the benchmark tasks."""
    input:
        wiring.inputs,
    output:
        "results/.store/benchmark/{key}/done",
    log:
        "results/.store/benchmark/{key}/stage.log",
    conda:
        wiring.environment
    threads: wiring.threads
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("benchmark"),
    shell:
        "{params.run} results/.store/benchmark/{wildcards.key}/job.json --threads {threads}"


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
    threads: wiring.threads
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("evaluate"),
    shell:
        "{params.run} results/.store/evaluate/{wildcards.key}/job.json --threads {threads}"


rule report:
    """Write the HTML report and its tables."""
    input:
        wiring.inputs,
    output:
        "results/.store/report/{key}/done",
    log:
        "results/.store/report/{key}/stage.log",
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("report"),
    shell:
        "{params.run} results/.store/report/{wildcards.key}/job.json --threads {threads}"


rule export:
    """Write the last model as GGUF, or with packed weights."""
    input:
        wiring.inputs,
    output:
        "results/.store/export/{key}/done",
    log:
        "results/.store/export/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("export"),
    shell:
        "{params.run} results/.store/export/{wildcards.key}/job.json --threads {threads}"

# Compute nodes may have no network, so these rules run where Snakemake does.


rule download:
    """Stream a URL or a Hub data set into documents."""
    input:
        wiring.inputs,
    output:
        "results/.store/download/{key}/done",
    log:
        "results/.store/download/{key}/stage.log",
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("download"),
    shell:
        "{params.run} results/.store/download/{wildcards.key}/job.json --threads {threads}"


rule fetch_tokenizer:
    """Download a named tokenizer."""
    input:
        wiring.inputs,
    output:
        "results/.store/fetch_tokenizer/{key}/done",
    log:
        "results/.store/fetch_tokenizer/{key}/stage.log",
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("fetch_tokenizer"),
    shell:
        "{params.run} results/.store/fetch_tokenizer/{wildcards.key}/job.json --threads {threads}"


rule adopt:
    """Download or read the model of another tool that training starts from."""
    input:
        wiring.inputs,
    output:
        "results/.store/adopt/{key}/done",
    log:
        "results/.store/adopt/{key}/stage.log",
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    threads: 2
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("adopt"),
    shell:
        "{params.run} results/.store/adopt/{wildcards.key}/job.json --threads {threads}"


rule fetch_tasks:
    """Download the data of the harness's tasks."""
    input:
        wiring.inputs,
    output:
        "results/.store/fetch_tasks/{key}/done",
    log:
        "results/.store/fetch_tasks/{key}/stage.log",
    localrule: True
    conda:
        wiring.environment
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("fetch_tasks"),
    shell:
        "{params.run} results/.store/fetch_tasks/{wildcards.key}/job.json --threads {threads}"

rule ingest:
    """Read local files into documents."""
    input:
        wiring.inputs,
    output:
        "results/.store/ingest/{key}/done",
    log:
        "results/.store/ingest/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("ingest"),
    shell:
        "{params.run} results/.store/ingest/{wildcards.key}/job.json --threads {threads}"


rule fingerprint:
    """Hash one shard of documents for deduplication."""
    input:
        wiring.inputs,
    output:
        "results/.store/fingerprint/{key}/done",
    log:
        "results/.store/fingerprint/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("fingerprint"),
    shell:
        "{params.run} results/.store/fingerprint/{wildcards.key}/job.json --threads {threads}"


rule split:
    """Find duplicates across all shards, and choose the validation documents."""
    input:
        wiring.inputs,
    output:
        "results/.store/split/{key}/done",
    log:
        "results/.store/split/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("split"),
    shell:
        "{params.run} results/.store/split/{wildcards.key}/job.json --threads {threads}"


rule clean:
    """Write the training documents of one shard, without contaminated ones."""
    input:
        wiring.inputs,
    output:
        "results/.store/clean/{key}/done",
    log:
        "results/.store/clean/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("clean"),
    shell:
        "{params.run} results/.store/clean/{wildcards.key}/job.json --threads {threads}"


rule tokenizer:
    """Train the tokenizer, or take a local one."""
    input:
        wiring.inputs,
    output:
        "results/.store/tokenizer/{key}/done",
    log:
        "results/.store/tokenizer/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: wiring.threads
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("tokenizer"),
    shell:
        "{params.run} results/.store/tokenizer/{wildcards.key}/job.json --threads {threads}"


rule tokens:
    """Turn one shard of documents into a token file."""
    input:
        wiring.inputs,
    output:
        "results/.store/tokens/{key}/done",
    log:
        "results/.store/tokens/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 4
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("tokens"),
    shell:
        "{params.run} results/.store/tokens/{wildcards.key}/job.json --threads {threads}"


rule chats:
    """Clean, split, render and pack the chats."""
    input:
        wiring.inputs,
    output:
        "results/.store/chats/{key}/done",
    log:
        "results/.store/chats/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("chats"),
    shell:
        "{params.run} results/.store/chats/{wildcards.key}/job.json --threads {threads}"


rule preferences:
    """Clean, split and render the preference pairs."""
    input:
        wiring.inputs,
    output:
        "results/.store/preferences/{key}/done",
    log:
        "results/.store/preferences/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("preferences"),
    shell:
        "{params.run} results/.store/preferences/{wildcards.key}/job.json --threads {threads}"

rule download:
    """Stream a URL or a Hub data set into documents."""
    input:
        wiring.inputs,
    output:
        "results/.store/download/{key}/done",
    log:
        "results/.store/download/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 1
    resources:
        mem_mb=1500,
    params:
        run=wiring.run("download", conda=USE_CONDA),
    shell:
        "{params.run} results/.store/download/{wildcards.key}/job.json --threads {threads}"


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
        mem_mb=1500,
    params:
        run=wiring.run("ingest", conda=USE_CONDA),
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
        mem_mb=1000,
    params:
        run=wiring.run("fingerprint", conda=USE_CONDA),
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
        mem_mb=1500,
    params:
        run=wiring.run("split", conda=USE_CONDA),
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
        mem_mb=1000,
    params:
        run=wiring.run("clean", conda=USE_CONDA),
    shell:
        "{params.run} results/.store/clean/{wildcards.key}/job.json --threads {threads}"


rule tokenizer:
    """Train or fetch the tokenizer."""
    input:
        wiring.inputs,
    output:
        "results/.store/tokenizer/{key}/done",
    log:
        "results/.store/tokenizer/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: 8
    resources:
        mem_mb=2000,
    params:
        run=wiring.run("tokenizer", conda=USE_CONDA),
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
        mem_mb=1000,
    params:
        run=wiring.run("tokens", conda=USE_CONDA),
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
        mem_mb=2000,
    params:
        run=wiring.run("chats", conda=USE_CONDA),
    shell:
        "{params.run} results/.store/chats/{wildcards.key}/job.json --threads {threads}"

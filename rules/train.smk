rule pretrain:
    """Pretrain, or go on from the last checkpoint."""
    input:
        wiring.inputs,
    output:
        "results/.store/pretrain/{key}/done",
    log:
        "results/.store/pretrain/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: ALL_CORES
    resources:
        mem_mb=wiring.training_memory,
    params:
        run=wiring.run("pretrain", conda=USE_CONDA),
    shell:
        "{params.run} results/.store/pretrain/{wildcards.key}/job.json --threads {threads}"


rule sft:
    """Fine-tune on the chats, or go on from the last checkpoint."""
    input:
        wiring.inputs,
    output:
        "results/.store/sft/{key}/done",
    log:
        "results/.store/sft/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: ALL_CORES
    resources:
        mem_mb=wiring.training_memory,
    params:
        run=wiring.run("sft", conda=USE_CONDA),
    shell:
        "{params.run} results/.store/sft/{wildcards.key}/job.json --threads {threads}"

rule pretrain:
    """Pretrain, or go on from the last checkpoint."""
    input:
        wiring.inputs,
    output:
        "results/.store/pretrain/{key}/done",
    log:
        "results/.store/pretrain/{key}/stage.log",
    conda:
        wiring.environment
    threads: wiring.threads
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("pretrain"),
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
        wiring.environment
    threads: wiring.threads
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("sft"),
    shell:
        "{params.run} results/.store/sft/{wildcards.key}/job.json --threads {threads}"


rule reference:
    """Score the preference pairs with the model that DPO starts from."""
    input:
        wiring.inputs,
    output:
        "results/.store/reference/{key}/done",
    log:
        "results/.store/reference/{key}/stage.log",
    conda:
        "../envs/snakelm.yaml"
    threads: wiring.threads
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("reference"),
    shell:
        "{params.run} results/.store/reference/{wildcards.key}/job.json --threads {threads}"


rule dpo:
    """Train on the preference pairs, or go on from the last checkpoint."""
    input:
        wiring.inputs,
    output:
        "results/.store/dpo/{key}/done",
    log:
        "results/.store/dpo/{key}/stage.log",
    conda:
        wiring.environment
    threads: wiring.threads
    resources:
        **wiring.resources(),
    params:
        run=wiring.run("dpo"),
    shell:
        "{params.run} results/.store/dpo/{wildcards.key}/job.json --threads {threads}"

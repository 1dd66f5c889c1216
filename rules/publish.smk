for result in wiring.plan.publications:

    rule:
        name:
            wiring.publish_rule(result)
        input:
            wiring.publish_inputs(result),
        output:
            [directory(folder) for folder in wiring.folders(result)],
            wiring.files(result),
        log:
            wiring.publish_job(result).replace(".json", ".log"),
        localrule: True
        conda:
            "../envs/snakelm.yaml"
        threads: 1
        resources:
            mem_mb=200,
        params:
            run=wiring.run("publish", conda=USE_CONDA),
            job=wiring.publish_job(result),
        shell:
            "{params.run} {params.job} {log}"


for result, needs in wiring.absent_results().items():

    rule:
        name:
            f"refuse_{result}"
        input:
            wiring.missing(result, needs),
        output:
            directory(f"results/{result}/model"),
        log:
            f"results/.store/publish/{result}-manifest.log",
        localrule: True
        conda:
            "../envs/snakelm.yaml"
        threads: 1
        resources:
            mem_mb=200,
        shell:
            "false"

for result in wiring.plan.publications:

    rule:
        name:
            wiring.publish_rule(result)
        input:
            wiring.publish_inputs(result),
        output:
            [directory(folder) for folder in wiring.folders(result)],
            wiring.outputs(result, report),
        log:
            wiring.publish_job(result).replace(".json", ".log"),
        localrule: True
        conda:
            "../envs/snakelm.yaml"
        threads: 1
        resources:
            mem_mb=200,
        params:
            run=wiring.run("publish"),
            job=wiring.publish_job(result),
        shell:
            "{params.run} {params.job} {log}"


for number, (path, reason) in enumerate(wiring.refusals().items()):

    rule:
        name:
            f"refuse_{number}"
        input:
            wiring.refuse(path, reason),
        output:
            path,
        log:
            f"results/.store/publish/refusal-{number}.log",
        localrule: True
        conda:
            "../envs/snakelm.yaml"
        threads: 1
        resources:
            mem_mb=200,
        shell:
            "false"

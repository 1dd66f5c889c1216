# These rules declare the files under results/, so that any of them can be a target, or the input of your own rule.

for result in publishing.results:

    rule:
        name:
            f"{result.name}_aside"
        input:
            request=result.request,
            after=result.just_before,
        output:
            temp(touch(result.aside)),
        log:
            result.aside_log,
        localrule: True
        conda:
            "../envs/snakelm.yaml"
        resources:
            mem_mb=200,
        params:
            command=result.aside_command,
        shell:
            "{params.command} --log {log} --set-aside"

    rule:
        name:
            result.name
        input:
            request=result.request,
            stored=result.stored,
            made_from=result.made_from,
            own_files_are_safe=ancient(result.aside),
        output:
            [directory(folder) for folder in result.folders],
            result.files(report),
        log:
            result.log,
        localrule: True
        conda:
            "../envs/snakelm.yaml"
        resources:
            mem_mb=200,
        params:
            command=result.command,
        shell:
            "{params.command} --log {log}"


rule publish_file:
    """A file whose name depends on the data, such as a shard or a table."""
    input:
        publishing.manifest_of_file,
    output:
        "{path}",
    log:
        ".snakemake/snakelm/logs/{path}.log",
    wildcard_constraints:
        path=publishing.further_files,
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    resources:
        mem_mb=200,
    params:
        command=publishing.command_for_file,
    shell:
        "{params.command} --log {log} --file {output:q}"


rule publish_nothing:
    """Says why this config has no such result."""
    input:
        publishing.refuse,
    output:
        "{path}",
    log:
        ".snakemake/snakelm/logs/{path}.log",
    wildcard_constraints:
        path=publishing.refused,
    localrule: True
    conda:
        "../envs/snakelm.yaml"
    resources:
        mem_mb=200,
    shell:
        "false"

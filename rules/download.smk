# Compute nodes may have no network, so these rules run where Snakemake does.


# Pin a Hub data set to a commit, and list its files.
use rule stage as list_hub with:
    wildcard_constraints:
        stage="list_hub",
    localrule: True


# Download one shard of those files.
use rule stage as fetch_hub with:
    input:
        listing=stored("list_hub"),
    wildcard_constraints:
        stage="fetch_hub",
    localrule: True


# Read a URL or a Hub data set into documents.
use rule stage as download with:
    input:
        fetched=stored("list_hub", "fetch_hub"),
        files=adapter.after_made_sources,
    wildcard_constraints:
        stage="download",
    localrule: True


# Download a named tokenizer.
use rule stage as fetch_tokenizer with:
    wildcard_constraints:
        stage="fetch_tokenizer",
    localrule: True


# Import the model that `init` names, from the Hub or from another tool's folder.
use rule stage as adopt with:
    input:
        files=adapter.after_made_sources,
    wildcard_constraints:
        stage="adopt",
    localrule: True


# Download the data of the lm-evaluation-harness tasks.
use rule stage as fetch_tasks with:
    wildcard_constraints:
        stage="fetch_tasks",
    localrule: True

# Each rule copies the template in stage.smk, and runs the module of its name in pipeline/stages/train/.
# `stored(...)` waits for the job's inputs from those stages. `preflight(...)` waits for an early check, here that the
# model can be exported. Both are in pipeline/engine/snakemake/adapter.py.

from pipeline.stages.planning.models import parent_stages


# Pretrain on the text.
use rule stage as pretrain with:
    input:
        tokens=stored("tokens"),
        tokenizer=stored("tokenizer", "fetch_tokenizer"),
        parent=stored(*parent_stages("pretrain")),
        check=preflight("exportable"),
    wildcard_constraints:
        stage="pretrain",


# Train on the chats.
use rule stage as sft with:
    input:
        parent=stored(*parent_stages("sft")),
        tokenizer=stored("tokenizer", "fetch_tokenizer"),
        chats=stored("chats"),
        check=preflight("exportable"),
    wildcard_constraints:
        stage="sft",


# Score the preference pairs with the model that DPO starts from.
use rule stage as reference with:
    input:
        model=stored(*parent_stages("dpo")),
        pairs=stored("preferences"),
    wildcard_constraints:
        stage="reference",


# Train on the preference pairs.
use rule stage as dpo with:
    input:
        parent=stored(*parent_stages("dpo")),
        pairs=stored("preferences"),
        reference=stored("reference"),
        check=preflight("exportable"),
    wildcard_constraints:
        stage="dpo",


# Train on the rewards of the model's own answers.
use rule stage as rl with:
    input:
        parent=stored(*parent_stages("rl")),
        tokenizer=stored("tokenizer", "fetch_tokenizer"),
        problems=stored("problems"),
        check=preflight("exportable"),
    wildcard_constraints:
        stage="rl",

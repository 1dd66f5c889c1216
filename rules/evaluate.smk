from pipeline.config.training_stages import STAGES
from pipeline.stages.planning.models import MODEL_STAGES


# Score one model on the benchmark tasks.
use rule stage as benchmark with:
    input:
        model=stored(*MODEL_STAGES),
        questions=stored("ingest", "download"),
        data=stored("fetch_tasks"),
    wildcard_constraints:
        stage="benchmark",


# Score and sample the models.
use rule stage as evaluate with:
    input:
        models=stored(*MODEL_STAGES),
        text=stored("split", "tokens", "ingest", "download"),
        chats=stored("chats"),
        pairs=stored("preferences", "reference"),
        problems=stored("problems"),
        tasks=stored("benchmark"),
    wildcard_constraints:
        stage="evaluate",


# Write the HTML report and its tables.
use rule stage as report with:
    input:
        scores=stored("evaluate"),
        counts=stored("clean"),
    wildcard_constraints:
        stage="report",
    localrule: True


# Refuse a model that llama.cpp cannot run. Training waits for this where the export is asked for.
use rule stage as exportable with:
    input:
        model=stored("adopt"),
        tokenizer=stored("tokenizer", "fetch_tokenizer"),
    wildcard_constraints:
        stage="exportable",


# Write the last model as GGUF with a Modelfile, or with packed weights.
use rule stage as export with:
    input:
        model=stored(*STAGES),
    wildcard_constraints:
        stage="export",

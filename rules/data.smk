# Read local files into documents.
use rule stage as ingest with:
    input:
        files=adapter.after_made_sources,
    wildcard_constraints:
        stage="ingest",


# Hash one shard of documents for deduplication.
use rule stage as fingerprint with:
    input:
        documents=stored("ingest", "download"),
    wildcard_constraints:
        stage="fingerprint",


# Find duplicates across all shards, and choose the validation documents. An experiment gets those of its base.
use rule stage as split with:
    input:
        documents=stored("ingest", "download"),
        fingerprints=stored("fingerprint"),
        ranked_on=stored("split"),
    wildcard_constraints:
        stage="split",


# Split the chats, pairs and problems, and keep held-out and benchmark prompts out of their training records.
use rule stage as holdout with:
    input:
        records=stored("ingest", "download"),
        validation_text=stored("split"),
    wildcard_constraints:
        stage="holdout",


# Search one shard of the text for held-out and benchmark examples.
use rule stage as scan with:
    input:
        documents=stored("ingest", "download"),
        examples=stored("holdout"),
    wildcard_constraints:
        stage="scan",


# Write the training documents of one shard, without contaminated ones. It waits for `scan` through the checkpoint
# `replan`, and reruns only if what `scan` finds has changed.
use rule stage as clean with:
    input:
        documents=stored("ingest", "download"),
        verdicts=stored("split"),
    wildcard_constraints:
        stage="clean",


# Train the tokenizer, or take that of a local folder or of the starting model.
use rule stage as tokenizer with:
    input:
        text=stored("clean"),
        chats=stored("ingest", "download"),
        holdout=stored("holdout"),
        start=stored("adopt"),
        files=adapter.after_made_sources,
    wildcard_constraints:
        stage="tokenizer",


# Turn one shard of documents into a token file.
use rule stage as tokens with:
    input:
        documents=stored("clean", "split"),
        tokenizer=stored("tokenizer", "fetch_tokenizer"),
        files=adapter.after_made_sources,
    wildcard_constraints:
        stage="tokens",


# Write the problems of reinforcement learning.
use rule stage as problems with:
    input:
        problems=stored("ingest", "download"),
        holdout=stored("holdout"),
    wildcard_constraints:
        stage="problems",


# Render and pack the chats.
use rule stage as chats with:
    input:
        chats=stored("ingest", "download"),
        tokenizer=stored("tokenizer", "fetch_tokenizer"),
        start=stored("adopt"),
        holdout=stored("holdout"),
        files=adapter.after_made_sources,
    wildcard_constraints:
        stage="chats",


# Render the preference pairs.
use rule stage as preferences with:
    input:
        pairs=stored("ingest", "download"),
        tokenizer=stored("tokenizer", "fetch_tokenizer"),
        start=stored("adopt"),
        holdout=stored("holdout"),
    wildcard_constraints:
        stage="preferences",

# yaml-language-server: $schema=schema.json
# Chimera on TinyStories. `micro` suits a laptop; `tiny` has 23M parameters and fits in 8 GB.
#   snakemake --cores 8 --configfile config/chimera.yaml
#   snakemake --cores 8 results/export/packed --configfile config/chimera.yaml
data:
  text: {hub: roneneldan/TinyStories, max_documents: 100_000}
  chats: {synthetic: questions, max_documents: 2000}
tokenizer: {vocab_size: 4096}
model:
  arch: chimera
  size: micro
  entropy_valve: {cutoffs: terciles}
pretrain: {steps: 625, batch_size: 16, grad_accum: 1}

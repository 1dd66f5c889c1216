# yaml-language-server: $schema=schema.json
# Every model family on one corpus, with the same steps and optimiser, ranked in one report. `torchtitan` needs the extra `jax`.
#   snakemake --cores 8 --keep-going --configfile config/compare.yaml
# Put your own text under `data`, and add `sweep: {seed: [0, 1, 2]}` to see how much of a lead is chance.
data:
  text: {synthetic: stories, max_documents: 4000}
model: {arch: qwen3, size: micro}
pretrain: {steps: 100, seq_len: 128, batch_size: 8, grad_accum: 1, optimizer: muon, schedule: wsd, short_rows: 0}
experiments:
  llama: {model: {arch: llama, size: micro}}
  moth: {model: {arch: moth, size: micro}}
  luna: {model: {arch: luna, size: micro}}
  chimera: {model: {arch: chimera, size: micro}}
  torchtitan: {model: {arch: torchtitan, size: micro}}

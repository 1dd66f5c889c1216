# yaml-language-server: $schema=schema.json
# Every model family on one corpus, with the same optimiser and equal FLOPs, ranked in one report. `torchtitan` needs the extra `jax`.
#   snakemake --cores 8 --keep-going --configfile config/compare.yaml
# A family that costs more per token gets fewer steps. With your own text under `data` the vocabulary changes those costs,
# so set the steps again by the report's column FLOPs.
# Add `sweep: {seed: [0, 1, 2]}` to see how much of a lead is chance.
data:
  text: {synthetic: stories, max_documents: 10000}
model: {arch: qwen3, size: micro}
pretrain: {steps: 480, seq_len: 128, batch_size: 8, grad_accum: 1, optimizer: muon, schedule: wsd, short_rows: 0}
experiments:
  llama: {model: {arch: llama, size: micro}}
  lfm2: {model: {arch: lfm2, size: micro}, pretrain: {steps: 520}}
  moth: {model: {arch: moth, size: micro}, pretrain: {steps: 450}}
  luna: {model: {arch: luna, size: micro}, pretrain: {steps: 425}}
  chimera: {model: {arch: chimera, size: micro}, pretrain: {steps: 100}}
  torchtitan: {model: {arch: torchtitan, size: micro}, pretrain: {steps: 18}}

# yaml-language-server: $schema=schema.json
# An acceptance run for new hardware. It fails when the loss is not finite or does not fall.
#   snakemake --cores 8 results/pretrain/model --configfile config/torchtitan-jax.yaml --config device=jax:tt
device: jax:cpu
data:
  text: {synthetic: stories, max_documents: 300}
tokenizer: {vocab_size: 2048, fill: true}    # debugmodel's own vocabulary
model: {arch: torchtitan, flavor: debugmodel}
pretrain:
  optimizer: sgd
  lr: 0.05
  grad_clip: 0
  warmup: 0
  decay_fraction: 0
  steps: 20
  seq_len: 32
  batch_size: 2
  eval_tokens: 256
  log_every: 1
  snapshots: []
  must_improve: true

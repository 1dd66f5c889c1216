# yaml-language-server: $schema=schema.json
# Moth at full size, for a GPU: 112M parameters in its blocks, and a table of 269M.
#   snakemake --cores 8 --configfile config/moth.yaml
data:
  text: {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_tokens: 2_000_000_000}
  chats: {hub: HuggingFaceTB/smol-smoltalk}
tokenizer: {vocab_size: 32768}
model: {arch: moth, size: 112m}
pretrain:
  optimizer: muon_sinkhorn
  lr: 0.003
  epochs: 1
  seq_len: 2048
  batch_size: 8
  grad_accum: 16
  warmup: 200
  decay_fraction: 0.2
sft:
  optimizer: muon_sinkhorn
  lr: 0.0003
  epochs: 1
  seq_len: 2048
  batch_size: 8
  grad_accum: 2
  warmup: 20
  decay_fraction: 0.25
  snapshots: [0.6, 0.8, 1.0]

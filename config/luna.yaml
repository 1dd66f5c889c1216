# yaml-language-server: $schema=schema.json
# Luna at full size (12 × 768), for a GPU. Its tokens take 36 bytes each on disk.
#   snakemake --cores 8 --configfile config/luna.yaml
seed: 1337
data:
  text: {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_tokens: 500_000_000}
  chats: {hub: HuggingFaceTB/smoltalk, config: everyday-conversations}
model: {arch: luna, size: base}
pretrain:
  optimizer: adamw
  lr: 0.0006
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: cosine
  epochs: 1
  seq_len: 1024
  batch_size: 8
  grad_accum: 2

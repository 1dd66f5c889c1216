# What each part of Chimera is worth: the same short run with one part changed.
#   snakemake --cores 8 --configfile benchmarks/chimera_parts.yaml --config 'data={text: TRAIN, validation: VALIDATION}'
tokenizer: {vocab_size: 4096}
model: {arch: chimera, size: micro, moe: {layers: [3, 7]}}
pretrain: {steps: 150, batch_size: 8, grad_accum: 1, optimizer: muon, schedule: wsd, short_rows: 0, eval_every: 150}
eval: {max_documents: 32}
experiments:
  only-GD: {model: {layer_pattern: GD}}
  only-XM: {model: {layer_pattern: XM}}
  only-TM: {model: {layer_pattern: TM}}
  only-SK: {model: {layer_pattern: SK}}
  no-experts: {model: {moe: {layers: []}}}
  no-loop: {model: {looping: {loop_range: [1, 1]}}}
  dense: {model: {arch: qwen3, layers: 8, width: 64, intermediate_size: 128, tie_embeddings: true}}

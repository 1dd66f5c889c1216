# Three families at about equal FLOPs, over three seeds. The README's picture is this run's report.
#   snakemake --cores 8 --configfile benchmarks/three_families.yaml --config 'data={text: TRAIN, validation: VALIDATION}'
tokenizer: {vocab_size: 4096}
model: {arch: qwen3, size: micro}
pretrain: {steps: 500, seq_len: 128, batch_size: 8}
experiments:
  llama: {model: {arch: llama, size: micro}}
  moth: {model: {arch: moth, size: micro}}
sweep: {seed: [0, 1, 2]}

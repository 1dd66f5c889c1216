# A small scaling sweep: three sizes and three token budgets.
#   snakemake --cores 8 --configfile benchmarks/scaling.yaml --config 'data={text: TRAIN, validation: VALIDATION}'
tokenizer: {vocab_size: 4096}
model: {layers: 2, rope_base: 300}
pretrain: {batch_size: 8}
sweep:
  model.width: [16, 32, 96]
  pretrain.tokens: [270_000, 600_000, 1_300_000]

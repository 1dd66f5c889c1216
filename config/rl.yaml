# yaml-language-server: $schema=schema.json
# Reinforcement learning without a network. A model is shown 300 examples of sorting digits, and then practises on
# thousands more, where it learns only whether it was right. docs/benchmarks.md has the figures.
#   snakemake --cores 8 --configfile config/rl.yaml
data:
  text: {synthetic: sorting, max_documents: 300}
  chats: {synthetic: sorting, max_documents: 300}
  problems: {synthetic: sorting, max_documents: 10000}
tokenizer: {kind: bytes}
model: {size: micro}
pretrain: {epochs: 2, seq_len: 32}
sft: {epochs: 12, lr: 0.02}
rl: {reward: exact}

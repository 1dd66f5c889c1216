# yaml-language-server: $schema=schema.json
# 103M parameters on 2 billion tokens of FineWeb-Edu, then SmolTalk, on one GPU. It has not run on a GPU.
#   snakemake --cores 8 --configfile config/fineweb-103m.yaml
device: cuda
data:
  text: {hub: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_tokens: 2_400_000_000}
  chats: {hub: HuggingFaceTB/smol-smoltalk}
model: {size: 103m}
# The two recipes have the same global batches, so a run of one resumes under the other.
pretrain: {tokens: 2_000_000_000, seq_len: 1024, batch_size: 16, grad_accum: 16}
sft: {epochs: 1, seq_len: 2048, batch_size: 4, grad_accum: 8}

# yaml-language-server: $schema=schema.json
# Real text from the Hub: TinyStories (Eldan and Li), then short everyday conversations from SmolTalk.
#   snakemake --cores 8 --configfile config/tinystories.yaml
data:
  text: {hub: roneneldan/TinyStories, max_documents: 200_000}
  validation: {hub: roneneldan/TinyStories, split: validation, max_documents: 1000}
  chats: {hub: HuggingFaceTB/smoltalk, config: everyday-conversations}
tokenizer: {vocab_size: 4096}
model: {size: small}
pretrain: {epochs: 1, seq_len: 256, batch_size: 32}
eval:
  prompts:
    - Once upon a time
    - Lily opened the box and

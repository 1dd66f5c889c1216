# yaml-language-server: $schema=schema.json
# The demo. Its stories and questions are synthetic, so it needs no network. Keys: README.md beside this file.
data:
  text: {synthetic: stories, max_documents: 12000}
  chats: {synthetic: questions, max_documents: 6000}
tokenizer: {vocab_size: 1024}
model: {layers: 2, width: 128, heads: 4}
pretrain: {steps: 400, seq_len: 128, batch_size: 16, short_rows: 0}
sft: {epochs: 1, batch_size: 16}
eval:
  prompts:
    - Once upon a time there was a fox named Mia.

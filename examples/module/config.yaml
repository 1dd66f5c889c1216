question: What is the capital of Italy?
language_model:
  data:
    text: {synthetic: stories, max_documents: 200}
    chats: made/chats.jsonl
  tokenizer: {vocab_size: 400}
  model: {size: micro}
  pretrain: {steps: 20, seq_len: 64}
  sft: {steps: 120, batch_size: 2, seq_len: 256}

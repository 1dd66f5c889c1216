data:
  text: {synthetic: stories, max_documents: 500}
  chats: {synthetic: questions, max_documents: 100}
tokenizer: {vocab_size: 400}
model: {arch: "gated_conv:GatedConvSettings", layers: 2, width: 64, kernel: 4}
pretrain: {steps: 60, seq_len: 64}
sft: {steps: 20}
eval: {max_chats: 5, max_tokens: 24}

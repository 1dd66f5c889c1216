data:
  text: {synthetic: stories, max_documents: 500}
tokenizer: {vocab_size: 400}
model: {size: micro}
pretrain: {steps: 60, seq_len: 64}
experiments:
  z-loss: {pretrain: {objective: "losses:with_z_loss"}}

custom: {largest: 30}  # for our own rule
data: {text: made/tables.jsonl}
tokenizer: {kind: bytes}
model: {size: micro}
pretrain: {steps: 60, seq_len: 32}
eval: {prompts: ["7 times 8"], max_tokens: 8}

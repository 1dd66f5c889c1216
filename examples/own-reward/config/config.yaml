data:
  problems: questions.csv
  chat_validation_fraction: 0.2
rl:
  init: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: true
  reward: rewards:short_opening
  lr: 0.001
  steps: 20
  batch_size: 4
  max_tokens: 24
  log_every: 1

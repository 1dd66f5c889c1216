# yaml-language-server: $schema=schema.json
# For your own data: snakelm run --configfile config/my.yaml
# Paths are relative to the folder that you run it in. README.md beside this file lists every key.
data:
  text: my-texts/            # text, PDFs, Word files, code, tables: a file, folder, glob or URL, or {hub: name}
  # chats: my-chats.jsonl    # for a chat model. `snakelm inspect FILE` shows how a file is read

# Train the best model that fits into 5 minutes. Without these two lines, the size and the length follow from the text.
model: {size: auto}
pretrain: {minutes: 5}

# To fine-tune a model from the Hugging Face Hub instead, keep only the chats above, and add:
# sft: {init: HuggingFaceTB/SmolLM2-135M-Instruct, lora: true}

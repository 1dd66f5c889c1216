# yaml-language-server: $schema=schema.json
# For your own data: snakelm run --configfile config/my.yaml
# Paths start at the folder that you run it in. README.md beside this file has every key.
data:
  text: my-texts/            # text, PDFs, Word files, code, tables: a file, folder, glob or URL, or {hub: name}
  # chats: my-chats.jsonl    # for a model that answers. `snakelm inspect FILE` shows how a file is read

# The size of the model follows from the time and the text. Without these two lines, it trains as long as the text deserves.
model: {size: auto}
pretrain: {minutes: 5}

# To fine-tune a model of the Hugging Face Hub instead, keep only the chats above, and add:
# sft: {init: HuggingFaceTB/SmolLM2-135M-Instruct, lora: true}

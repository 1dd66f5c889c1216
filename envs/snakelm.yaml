# For `--sdm conda`: the dependencies in pyproject.toml, at the versions in constraints.txt.
channels:
  - conda-forge
dependencies:
  - conda-forge::python=3.11
  - conda-forge::pip
  - pip:
      - charset-normalizer==3.5.3
      - datasets==4.7.0
      - gguf==0.19.0
      - huggingface-hub==1.33.0
      - jinja2==3.1.6
      - matplotlib==3.11.2
      - numpy==2.4.6
      - peft==0.22.0
      - psutil==7.2.2
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - rensa==0.5.0
      - requests==2.34.2
      - safetensors==0.8.0
      - scipy==1.17.1
      - tiktoken==0.14.0
      - tokenizers==0.23.3
      - torch==2.13.0
      - tqdm==4.70.2
      - transformers==5.24.1
      - xxhash==4.1.0
      - zstandard==0.26.0

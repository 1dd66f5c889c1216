PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint envs/constraints.txt
# One worker more than cores: the tests of Slurm and of several processes mostly wait.
WORKERS ?= --numprocesses 3 --dist worksteal
PYTEST := $(BIN)/python -m pytest $(WORKERS)
# The slow tests that lean most on other libraries.
LIBRARY_TESTS := tests/data/test_hub_sources.py tests/devices tests/evaluation/test_tasks.py \
	tests/models/test_brought.py tests/models/test_fine_tuning.py tests/models/test_hub.py \
	tests/models/test_recent_models.py tests/native/test_hub_models.py tests/tokenization tests/engine/test_upgrades.py
# The tests start many processes, which would each compile snakelm anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup test test-suite test-jax quick test-oldest test-newest lint generated bench

demo: .venv/installed
	$(BIN)/snakemake --cores all
	@echo "Open results/report.html, or ask the model:"
	@echo "  $(BIN)/snakelm generate results/sft/model --chat --prompt 'Mia was a little fox. One cold day, Mia went to the park. There Mia found a red kite. Mia took the kite home and ate some soup. That night Mia felt calm. The calm fox dreamed of soup and a red kite. What did Mia find?'"

setup: .venv/installed-dev

# The three parts run side by side. The two short ones print when they end.
test: setup
	$(MAKE) --no-print-directory --jobs --keep-going --output-sync=target lint test-suite test-jax

test-suite: setup
	+$(PYTEST)

# Importing TorchAX breaks torch.compile, so these tests have a process of their own.
test-jax: setup
	$(BIN)/python -m pytest tests/training/test_jax.py

quick: lint
	$(PYTEST) -m "not slow"

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest $(WORKERS) -m "not slow" --ignore tests/models/test_titan.py

# Each run upgrades everything. The extra jax is left out, since TorchTitan would hold datasets and huggingface-hub back.
test-newest: | .venv-newest/bin/uv
	.venv-newest/bin/uv pip install --quiet --python .venv-newest --upgrade torch
	.venv-newest/bin/uv pip install --quiet --python .venv-newest --upgrade \
		"$$(.venv-newest/bin/uv pip freeze --quiet --python .venv-newest | grep ^torch==)" \
		--editable ".[eval,quantize,tensorboard]" hypothesis pytest pytest-xdist trl snakemake-executor-plugin-cluster-generic
	.venv-newest/bin/python -m pytest $(WORKERS) -m "not slow" --ignore tests/models/test_titan.py
	.venv-newest/bin/python -m pytest $(WORKERS) -m slow $(LIBRARY_TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(CXX) -std=c++17 -fsyntax-only -fopenmp-simd -Wall -Wextra -Wshadow -Werror -Ipipeline/devices/native $$(find pipeline -name '*.cpp')
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile rules
	folder=$$(mktemp -d) && $(BIN)/snakemake --lint --directory $$folder; status=$$?; rm -rf $$folder; exit $$status

generated: setup
	SNAKELM_DESCRIBE_SETTINGS=1 $(BIN)/python -m pipeline.config.reference config

bench: setup
	@test -n "$(CORPUS)" || { echo "usage: make bench CORPUS=train.jsonl [VALIDATION=val.jsonl]"; exit 2; }
	$(BIN)/python -m benchmarks.throughput "$(CORPUS)"
	@test -z "$(VALIDATION)" || $(BIN)/python -m benchmarks.race "$(CORPUS)" "$(VALIDATION)"

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "snakelm needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml envs/constraints.txt | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml envs/constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev,jax,eval,tensorboard]"
	@touch .venv/installed $@

# As on a machine that brings its own torch: that comes first, and snakelm must leave it in place.
.venv-oldest/installed: pyproject.toml envs/oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --requirement envs/oldest.txt
	.venv-oldest/bin/python -m pip install --quiet --editable ".[eval,tensorboard]" hypothesis pytest pytest-xdist
	.venv-oldest/bin/python -m pip install --quiet --no-index --requirement envs/oldest.txt
	@touch $@

.venv-newest/bin/uv:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet uv

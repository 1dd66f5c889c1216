PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint envs/constraints.txt
# One worker more than cores: the tests of Slurm and of several processes mostly wait.
PYTEST := $(BIN)/python -m pytest --numprocesses 3 --dist worksteal
# The tests start hundreds of processes, which would each compile snakelm anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup test quick test-oldest lint generated bench

demo: .venv/installed
	$(BIN)/snakemake --cores all
	@echo "Open results/report.html, or ask the model:"
	@echo "  $(BIN)/snakelm generate results/sft/model --chat --prompt 'Mia was a little fox. One cold day, Mia went to the park. There Mia found a red kite. Mia took the kite home and ate some soup. That night Mia felt calm. The calm fox dreamed of soup and a red kite. What did Mia find?'"

setup: .venv/installed-dev

test: lint
	$(PYTEST)
	$(PYTEST) tests/training/test_jax.py

quick: lint
	$(PYTEST) -m "not slow"

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest --numprocesses 3 --dist worksteal -m "not slow" --ignore tests/models/test_titan.py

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
	$(BIN)/python -m pipeline.stages.planning.first_defaults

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

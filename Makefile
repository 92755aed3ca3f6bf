PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow test-clusters test-frameworks test-gpu lint bench bench-gpu chaos plants reference FORCE

demo: .venv/.train
	$(BIN)/spinctl demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 4 --dist worksteal

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "slow and not clusters and not gpu"

test-clusters: .venv/.dev
	$(BIN)/pytest -m "clusters and not slow"

test-frameworks: .venv/.frameworks
	$(BIN)/pytest -m frameworks tests/frameworks

test-gpu:
	@$(PYTHON) tests/gpu/run.py

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m compileall -q spin agent
	$(BIN)/python -m benchmarks

bench-gpu: .venv/.bench
	$(BIN)/python -m benchmarks.training --gpu

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos

plants: .venv/.dev
	$(BIN)/python -m tests.plants

reference: .venv/.dev
	$(BIN)/python -m tests.reference > docs/commands.md

# Checked every time, and rewritten only with a new .venv.
.venv/pyvenv.cfg: FORCE
	@$(PYTHON) .ci/prepare-venv $(if $(filter file,$(origin PYTHON)),,--chosen)

.venv/.train: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) '.[train]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) '.[train,plot,dev]'
	touch $@

.venv/.bench: .venv/.dev
	$(INSTALL) '.[bench]'
	touch $@

.venv/.frameworks: .venv/.dev
	$(INSTALL) '.[frameworks]'
	touch $@

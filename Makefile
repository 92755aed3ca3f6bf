PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-clusters test-gpu lint bench chaos reference

demo: .venv/.train
	$(BIN)/spinctl demo

test: .venv/.dev
	$(PYTEST)

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "slow and not clusters and not gpu"

test-clusters: .venv/.dev
	$(BIN)/pytest -m "clusters and not slow"

# The launcher's tests look at who holds the GPU, so they have it to themselves.
test-gpu: .venv/.dev
	$(PYTEST) -m gpu tests/examples
	$(BIN)/pytest -m gpu tests/gpu

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/python -m compileall -q spin agent
	$(BIN)/python -m benchmarks

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos

reference: .venv/.dev
	$(BIN)/python -m tests.reference > docs/commands.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.train: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[train]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[train,plot,dev]'
	touch $@

.venv/.bench: .venv/.dev
	$(INSTALL) '.[bench]'
	touch $@

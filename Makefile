PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest

.PHONY: install demo test test-recipes test-exports test-faults test-chaos test-packaging test-slurm test-gpu lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[deepspeed,postgres,dev]"
	touch $@

demo: install
	$(BIN)/sweeper run search_spaces/quickstart.yaml

test: install
	$(PYTEST) -n 2 --dist loadfile

test-recipes: install
	$(PYTEST) -n 2 -m recipes

test-exports: install
	$(PYTEST) -n 2 -m exports

test-faults: install
	$(PYTEST) -n 2 -m faults

test-chaos: install
	CHAOS_FAULTS=210 $(PYTEST) -m faults -rP tests/driver/test_chaos.py

test-packaging: install
	$(PYTEST) -m packaging

test-slurm: install
	tests/support/loopback.sh $(PYTEST) -m slurm

test-gpu: install
	$(PYTEST) -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m sweeper.spec.reference > docs/spec.md

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest
# Three workers keep two cores busy, since many tests wait. Each takes a run of neighbours, which share their fixtures.
PARALLEL := $(PYTEST) -n 3 --dist worksteal
LOWEST := .venv-lowest
# The transformers that many servers run. The tests put this folder first on the path of a process that loads exports.
SERVING := .transformers-4
SERVING_PINS := transformers==4.57.6 huggingface-hub==0.36.0 tokenizers==0.22.1
# This build has the converter, which later ones on conda-forge lack. conda and mamba take the same arguments.
LLAMA_CPP := .llama.cpp
CONDA ?= micromamba

.PHONY: install llama-cpp demo test test-all test-integration test-recipes test-objectives test-exports test-faults test-chaos test-packaging test-slurm test-lowest test-gpu lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dashboard,deepspeed,postgres,dev]"
	touch $@

$(LOWEST)/bin/uv:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --constraint constraints.txt uv

# Each floor becomes a pin, so one that cannot be installed is an error and is never silently passed over.
$(LOWEST)/.installed: pyproject.toml constraints.txt | $(LOWEST)/bin/uv
	grep -oE '"[][[:alnum:]._-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(LOWEST)/pins.txt
	grep -E '^(hypothesis|jsonschema|playwright|pytest)==' constraints.txt >> $(LOWEST)/pins.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/pins.txt \
		--build-constraint $(LOWEST)/pins.txt --editable ".[dashboard,deepspeed,mysql,postgres]" \
		hypothesis jsonschema playwright pytest
	touch $@

$(SERVING)/.installed: Makefile | $(INSTALLED)
	rm -rf $(SERVING)
	$(BIN)/pip install --quiet --no-deps --target $(SERVING) $(SERVING_PINS)
	touch $@

llama-cpp: $(LLAMA_CPP)/bin/llama-server

$(LLAMA_CPP)/bin/llama-server:
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(LLAMA_CPP) --override-channels --channel conda-forge 'llama.cpp=8646=cpu*'

demo: install
	$(BIN)/sweeper run search_spaces/quickstart.yaml

test: install
	$(PARALLEL)

# The quick suite and the targets down to test-packaging, but for test-chaos. One run starts its servers only once.
test-all: install llama-cpp $(SERVING)/.installed
	$(PARALLEL) -m "not gpu and not slurm" --durations 20

test-integration: install
	$(PARALLEL) -m integration

test-recipes: install llama-cpp
	$(PARALLEL) -m recipes

test-objectives: install
	$(PARALLEL) -m objectives

test-exports: install llama-cpp $(SERVING)/.installed
	$(PARALLEL) -m exports

test-faults: install
	$(PARALLEL) -m faults

test-chaos: install
	CHAOS_FAULTS=300 $(PYTEST) -n 2 -m faults -rP tests/driver/test_chaos.py tests/driver/test_chaos_winners.py

test-packaging: install
	$(PYTEST) -m packaging

test-slurm: install
	tests/support/loopback.sh $(PYTEST) -m slurm

# Enough to reach each dependency. `-m ""` lets in the one fault test that needs MySQL's driver.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -m "" tests/cli tests/metrics tests/protocol tests/spec tests/data/test_readers.py \
		tests/tracking/test_compat.py tests/tracking/test_terminal.py \
		tests/training/test_attention.py tests/training/test_compat.py tests/training/test_loss.py \
		tests/api/test_run.py::test_a_study_is_stored_and_optuna_opens_it \
		tests/api/test_smoke_doctor_init.py::test_doctor_names_what_is_wrong \
		'tests/results/test_report.py::test_any_number_of_trials_is_shown_and_users_text_stays_text[1]' \
		tests/results/test_statistics.py::test_a_trial_that_is_truly_worse_is_not_tied \
		tests/search/test_search.py::test_samples_have_the_right_types_and_stay_in_their_ranges \
		tests/store/test_store.py::test_first_drivers_on_mysql_take_turns_to_create_the_tables \
		tests/tracking/test_wandb.py::test_online_a_resumed_trial_keeps_its_run_and_the_key_is_written_nowhere \
		tests/training/test_scores.py::test_a_score_is_what_the_reloaded_adapter_gives_one_example_at_a_time \
		tests/training/test_scores.py::test_the_untuned_loss_is_measured_once \
		tests/training/test_scores.py::test_each_sampled_value_reaches_the_optimiser_or_the_adapter

test-gpu: install
	$(PYTEST) -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m sweeper.spec.reference > docs/spec.md

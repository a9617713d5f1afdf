# Every target does its own set-up. Only Python 3.11 to 3.14 is needed, and Java 17 with Maven for a broker.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PORT ?= 9092

.PHONY: help demo test bounds lint format generate kafka bench chaos constraints clean

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 13

demo: $(VENV)/.run ## Watch the worker learn from a generated click stream; needs no Docker or Java
	$(BIN)/occfm demo $(ARGS)

# One more than the cores, since many tests mostly wait for a broker.
TEST_PROCESSES ?= $(shell $(PYTHON) -c "import os; print(min(os.cpu_count() + 1, 4))")

test: $(VENV)/.dev ## Run the tests; ARGS go to pytest
	$(BIN)/pytest --numprocesses=$(TEST_PROCESSES) --dist=loadfile --no-loadscope-reorder --share $(ARGS)

# numba's cache does not tell checked code from unchecked, so this run has its own.
bounds: $(VENV)/.dev ## Run the learner's and the engine's tests with every index checked
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.cache/checked-kernels \
		$(BIN)/pytest -p no:cacheprovider tests/occfm/solvers tests/occfm/features tests/engine $(ARGS)

lint: $(VENV)/.dev ## Check style, types and the layering of imports
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

generate: $(VENV)/.dev ## Rewrite the files that are generated from the code
	$(BIN)/python -m deploy.generate
	$(BIN)/python -m docs.generate

kafka: ## Run a real Kafka broker on 127.0.0.1:9092, or on PORT, until interrupted
	$(PYTHON) -m tests.support.broker --port $(PORT)

bench: $(VENV)/.bench ## Measure accuracy, speed and memory beside the peers
	$(BIN)/python -m benchmarks.learner
	$(BIN)/python -m benchmarks.learner_accuracy
	$(BIN)/python -m benchmarks.learner_delays
	$(BIN)/python -m benchmarks.learner_scale
	$(BIN)/python -m benchmarks.learner_merging
	$(BIN)/python -m benchmarks.worker
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.light_load
	$(BIN)/python -m benchmarks.checkpoint
	$(BIN)/python -m benchmarks.open_events
	$(BIN)/python -m benchmarks.open_events_peer
	$(BIN)/python -m benchmarks.memory_backlog
	$(BIN)/python -m benchmarks.shards
	$(BIN)/python -m benchmarks.shards_loss
	$(BIN)/python -m benchmarks.dimension
	$(BIN)/python -m benchmarks.regret
	$(BIN)/python -m benchmarks.backtest
	$(BIN)/python -m benchmarks.decode
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.steering
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.publishing
	$(BIN)/python -m benchmarks.bandits
	$(BIN)/python -m benchmarks.off_policy
	$(BIN)/python -m benchmarks.slow_conversions

chaos: $(VENV)/.dev ## Strike workers, brokers, store and registry with faults, then check that nothing was lost
	$(BIN)/python -m tests.chaos $(ARGS)

constraints: ## Pin every dependency at its newest version
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/pip install --quiet ".[dev,bench]"
	echo "# The versions that are tested. Written by: make constraints" > constraints.txt
	build/constraints/bin/pip freeze --exclude occfm >> constraints.txt

clean: ## Delete the environment and the caches
	rm -rf $(VENV) .cache build dist .mypy_cache .ruff_cache .pytest_cache .import_linter_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 15) else "occfm needs Python 3.11 to 3.14: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

EXTRAS_dev := [dev]
EXTRAS_bench := [bench]
$(VENV)/.run $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt --editable ".$(EXTRAS_$*)"
	@touch $@

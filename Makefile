PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest test-image soak lint bench bench-pipeline gpu

demo: .venv/installed
	$(BIN)/orbit demo

test: .venv/installed-test
	$(BIN)/python -m pytest -n 2 --dist loadgroup

# The tests again, with the lowest version of each dependency. TESTS picks some.
LOWEST ?= .venv/lowest
test-lowest: .venv/installed-test
	$(BIN)/python tests/lowest.py $(LOWEST)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(LOWEST)/bin/python -m pytest -p xdist -p pytest_timeout -n 2 --dist loadgroup $(TESTS)

# The Dockerfile's steps in a minimal Debian, and then the demo there. It needs root, but no Docker.
test-image:
	$(PYTHON) -m tests.infra.image

SEED ?= 1
FAULTS ?= 1000
soak: .venv/installed-test
	$(BIN)/python -m tests.soak --seed $(SEED) --faults $(FAULTS) $(if $(WEED),--seaweed "$(WEED)")

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks

bench-pipeline: .venv/installed
	$(BIN)/python -m benchmarks.pipeline

# For a machine that has torch, but no Ray, Prefect or network: it installs nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu $(if $(WEIGHTS),--weights "$(WEIGHTS)")

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@ .venv/installed

# PYTHON makes the environment in VENV. PINS adds requirements to it, such as 'xgboost==3.2.*'.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN = $(VENV)/bin

.PHONY: demo test lint test-long test-docs test-hosts test-gpu soak bench

demo: $(VENV)/demo.installed
	$(BIN)/python examples/flights.py

test: $(VENV)/test.installed
	$(BIN)/pytest

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The notebooks, the manual's examples, the report page and cluster/. Needs chromium, shellcheck and systemd.
test-docs: $(VENV)/test.installed $(VENV)/demo.installed $(VENV)/docs.installed
	$(BIN)/pytest tests/docs

test-long: $(VENV)/test.installed
	$(BIN)/pytest -m long $(ARGS)

# Needs root, iproute2 and nftables.
test-hosts: $(VENV)/test.installed
	$(BIN)/pytest tests/hosts

# With a GPU, first: $(BIN)/pip install -e '.[gpu-cu13]'
test-gpu: $(VENV)/test.installed
	$(BIN)/pytest tests/gpu -rs -s

soak: $(VENV)/test.installed
	$(BIN)/dtrain soak $(ARGS)

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[$*]' $(PINS)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

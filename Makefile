PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto
ENVIRONMENTS := $(basename $(notdir $(wildcard tests/frameworks/environments/*.txt)))

.PHONY: demo test test-all faults lint bench clean

demo: .venv/ready
	rm -rf build/demo
	$(BIN)/arcaeon-instrument demo --folder build/demo $(if $(MODEL),--model $(MODEL))
	@echo
	$(BIN)/python examples/check_with_arcaeon.py build/demo/agent-audit/ledgers/billing.jsonl

test: .venv/ready
	$(PYTEST) -m "not extended"

test-all: .venv/ready build/litewitness/usr build/claude-code/node_modules $(ENVIRONMENTS:%=build/frameworks/%/ready)
	$(PYTEST)

faults: .venv/ready
	FAULTS=all $(PYTEST) tests/faults

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(ONLY)

clean:
	rm -rf .venv .venv-bench build dist

build/litewitness/usr:
	bash tests/get-litewitness $(CURDIR)/build/litewitness

build/claude-code/node_modules:
	npm install --silent --ignore-scripts --prefix $(@D) @anthropic-ai/claude-code@2.1.358

# Frameworks share an environment where their requirements agree. uv installs them in seconds.
build/frameworks/%/ready: tests/frameworks/environments/%.txt $(wildcard integrations/*/requirements.txt) pyproject.toml | .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable . hypothesis pytest --requirement $<
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-bench/ready: pyproject.toml benchmarks/peers.txt benchmarks/masking.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable ".[postgres,server]" --requirement benchmarks/peers.txt --requirement benchmarks/masking.txt
	touch $@

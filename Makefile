PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --dist worksteal
WEED := build/seaweedfs/bin/weed
ENVIRONMENTS := $(basename $(notdir $(wildcard tests/frameworks/environments/*.txt)))

# The tests start thousands of processes. Without bytecode, each would compile everything that it imports.
unexport PYTHONDONTWRITEBYTECODE

NEWEST_PYTHON ?= 3.15
EXTRAS := $(shell sed -n '/^.project.optional-dependencies/,/^dev =/s/^\([a-z]*\) = .*/\1/p' pyproject.toml | grep -vx dev)
TEST_TOOLS := arcaeon==0.10.0 googleapis-common-protos hypothesis pandas pytest pytest-xdist sqlalchemy \
	opentelemetry-exporter-otlp-proto-http

# These quick tests depend most on the version of Python or of a library: the adapters, which read stack frames and
# private attributes; signals; masking; the stored format; and one test file for each server and client.
PORTABLE_TESTS := \
	$(patsubst %,tests/adapters/test_%.py,decisions decorator langchain langchain_statuses otel sampling) \
	$(patsubst %,tests/recording/test_%.py,call context policy) \
	$(patsubst %,tests/hosts/test_%.py,interrupts stopping) \
	$(patsubst %,tests/masking/test_%.py,masking values) \
	tests/store/test_folder.py tests/project/test_format_1.py tests/cli/test_demo.py \
	tests/servers/test_receiver.py tests/proof/test_witness_clients.py tests/mcp/test_ledger_server.py

.PHONY: demo test test-all test-newest test-lowest faults lint bench clean

demo: .venv/ready
	rm -rf build/demo
	$(BIN)/arcaeon-instrument demo --folder build/demo $(if $(MODEL),--model $(MODEL))
	@echo
	$(BIN)/python examples/check_with_arcaeon.py build/demo/agent-audit/ledgers/billing.jsonl

test: .venv/ready
	$(PYTEST) -m "not extended"

test-all: .venv/ready build/litewitness/usr $(WEED) build/claude-code/node_modules $(ENVIRONMENTS:%=build/frameworks/%/ready)
	$(PYTEST)

# The lowest versions cannot be installed beside the launcher or OpenInference, and have no `per_call` approvals.
test-newest test-lowest: test-%: build/%/ready
	build/$*/bin/pytest -n auto -m "not extended" -k "not launcher and not openinference and not per_call" $(PORTABLE_TESTS)

faults: .venv/ready
	FAULTS=all $(PYTEST) tests/faults

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/ready $(WEED) $(if $(filter frameworks,$(or $(ONLY),frameworks)),$(ENVIRONMENTS:%=build/frameworks/%/ready))
	.venv-bench/bin/python benchmarks/run.py $(ONLY)

clean:
	rm -rf .venv .venv-bench build dist

build/litewitness/usr:
	bash tests/get-litewitness $(CURDIR)/build/litewitness

# The tests of archives need an S3 server that enforces locks. They also find a `weed` on the PATH.
$(WEED):
	@command -v micromamba >/dev/null || { echo "Without micromamba, SeaweedFS is not installed."; exit 0; }; \
	micromamba create --quiet --yes --prefix $(CURDIR)/build/seaweedfs --channel conda-forge seaweedfs=4.18

build/claude-code/node_modules:
	npm install --silent --ignore-scripts --prefix $(@D) @anthropic-ai/claude-code@2.1.358

# Frameworks share an environment where their requirements agree. uv installs them in seconds.
build/frameworks/%/ready: tests/frameworks/environments/%.txt $(wildcard integrations/*/requirements.txt) pyproject.toml | .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable . hypothesis pytest --requirement $<
	touch $@

build/newest/ready: pyproject.toml | .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --only-binary :all: --compile-bytecode \
		--editable . --requirement pyproject.toml $(EXTRAS:%=--extra %) $(TEST_TOOLS)
	touch $@

build/lowest/ready: pyproject.toml | .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip compile --quiet --python $(@D) --resolution lowest-direct pyproject.toml $(EXTRAS:%=--extra %) > $(@D)/versions.txt
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode --editable . --requirement $(@D)/versions.txt $(TEST_TOOLS)
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-bench/ready: pyproject.toml benchmarks/peers.txt benchmarks/masking.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable ".[archive,postgres,server]" --requirement benchmarks/peers.txt --requirement benchmarks/masking.txt
	touch $@

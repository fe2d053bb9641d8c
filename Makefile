# Every target sets up .venv by itself. It needs Python 3.11 or later: `make PYTHON=python3.12 ...`.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Where `make proto` writes the stubs.
STUBS := proto

.PHONY: test-gpu bench-gpu bench-network
.PHONY: demo test chaos check-wheel lint proto bench

## Start a local cluster, then run and verify randperm.
demo: $(VENV)/.has-herds
	$(BIN)/python examples/demo.py

## Run the tests: make test ARGS="-k conveyor"
JOBS ?= 3
test: $(VENV)/.has-dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadgroup $(ARGS)

## Run simulated clusters under faults: make chaos FIRST=10000 SEEDS=500
FIRST ?= 0
SEEDS ?= 10000
chaos: $(VENV)/.has-dev
	$(BIN)/python -m tests.sim.chaos $(FIRST) $(SEEDS)

## Install a wheel into a new environment, and run the README's program there. ARGS=--git installs
## the last commit by its URL instead.
check-wheel:
	$(PYTHON) tests/check_wheel.py $(ARGS)

## Check style, types, the import rules, and that the committed stubs are current.
lint: $(VENV)/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && \
	$(MAKE) --silent proto STUBS="$$fresh" && \
	diff -r -x '*.proto' -x __init__.py -x __pycache__ "$$fresh/herds_proto/v1" proto/herds_proto/v1 \
	|| { echo 'The stubs are out of date: run `make proto`.'; exit 1; }

## Regenerate the gRPC stubs.
proto: $(VENV)/.has-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
		--python_out="$(STUBS)" --grpc_python_out="$(STUBS)" \
		--mypy_out="quiet:$(STUBS)" --mypy_grpc_out="quiet:$(STUBS)" \
		proto/herds_proto/v1/*.proto

## Measure HERDS beside Ray, Dask and mpi4py: make bench ARGS="--only chain"
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

## Measure HERDS beside mpi4py between network namespaces: make bench-network ARGS="--delay-ms 5"
bench-network: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.network $(ARGS)

## Run the GPU tests on a real one. With a CUDA 13 driver: make test-gpu CUDA=13
CUDA ?= 12
test-gpu: $(VENV)/.has-dev $(VENV)/.has-cuda$(CUDA)
	HERDS_TEST_DEVICE=cuda:0 $(BIN)/python -m pytest tests/gpu $(ARGS)

## Measure transforms on a GPU beside bare CuPy: make bench-gpu ARGS="--scale 0.25"
bench-gpu: $(VENV)/.has-cuda$(CUDA)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("HERDS needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-herds: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(addprefix $(VENV)/.has-,dev bench cuda12 cuda13): $(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@ $(VENV)/.has-herds

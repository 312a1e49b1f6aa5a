PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: try test lint types stubs bench chaos clean

# Debian and Ubuntu ship venv without ensurepip, and adding it takes root: bring pip another way.
$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) packaging/make_venv.py $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

try: $(VENV)/ready
	$(BIN)/devwarden try

test: $(VENV)/ready
	$(PYTEST) -n 4 $(ARGS)

# The three folders install as devwarden.*, which static tools can only see through links.
build/tree/devwarden:
	mkdir -p $@
	ln -s ../../../proto ../../../supervisor ../../../workers $@/

lint: $(VENV)/ready build/tree/devwarden
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=build/tree $(BIN)/lint-imports --no-cache

types: $(VENV)/ready build/tree/devwarden
	MYPYPATH=build/tree $(BIN)/mypy -p devwarden

stubs: $(VENV)/ready build/tree/devwarden
	cd build/tree && ../../$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. \
		devwarden/proto/stubs/*.proto

# Compiled as the package is, even where Python is told to write no bytecode.
bench: $(VENV)/ready
	$(BIN)/python -m compileall -q proto supervisor workers
	$(BIN)/python -m tests.bench $(ARGS)

chaos: $(VENV)/ready
	$(BIN)/python -m tests.chaos $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

.PHONY: deb test-kubelet test-arm64 test-guest test-gpu

ARCH := $(shell dpkg --print-architecture 2>/dev/null)
DEPENDENCIES := build/deb-dependencies-$(ARCH)

$(DEPENDENCIES): pyproject.toml constraints.txt packaging/deb/dependencies.py | $(VENV)/ready
	$(BIN)/python packaging/deb/dependencies.py $@ $(ARCH)

deb: $(VENV)/ready $(DEPENDENCIES)
	$(BIN)/python packaging/deb/build.py $(DEPENDENCIES) $(ARCH)

test-kubelet: $(VENV)/ready
	$(PYTEST) --timeout 600 $(or $(TESTS),tests/kubelet) $(ARGS)

# It only reads, so it may run beside pods and beside the service.
test-gpu: $(VENV)/ready
	$(PYTEST) --timeout 600 tests/gpu $(ARGS)

test-arm64: $(VENV)/ready
	$(PYTEST) --timeout 900 tests/arm64 $(ARGS)

# The limit leaves out fixtures, which may build an image or queue behind another run's guest.
test-guest: $(VENV)/ready
	$(PYTEST) --timeout 1200 -o timeout_func_only=true $(or $(TESTS),tests/guest) $(ARGS)

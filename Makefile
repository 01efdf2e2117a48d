PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all simdev lint gpu-check

demo: $(VENV)/installed-all
	PYTHON=$(BIN)/python examples/demo.sh

# The tests start hundreds of interpreters, which should not each compile the source.
test: $(VENV)/installed-dev
	$(MAKE) -j 2 lint simdev
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal $(TESTS)

# Also the further rank counts and combinations, for which CI has no time.
test-all:
	$(MAKE) test TESTS="-m ''"

simdev: $(VENV)/installed-dev
	$(BIN)/python -m tests.simdev

# With whatever $(PYTHON) already has. DEVICE=sim rehearses it; HALF=core or HALF=trainer runs half.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(or $(DEVICE),cuda) $(HALF)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@

PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu-check

demo: $(VENV)/installed-all
	PYTHON=$(BIN)/python examples/demo.sh

test: lint
	$(BIN)/python -m tests.simdev
	$(BIN)/python -m pytest -n 2 --dist worksteal

# With whatever $(PYTHON) already has. DEVICE=sim rehearses it.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(DEVICE)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@

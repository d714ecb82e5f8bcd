export ORT_DISABLE_TELEMETRY = 1
export OPENVINO_TELEMETRY_OPTOUT = 1
export NNCF_CI = 1
export HF_HUB_DISABLE_TELEMETRY = 1

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/narrowcast optimize hf://Xenova/all-MiniLM-L6-v2 --data examples/sentences.txt -o build/demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

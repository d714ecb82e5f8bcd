export ORT_DISABLE_TELEMETRY = 1
export OPENVINO_TELEMETRY_OPTOUT = 1
export NNCF_CI = 1
export HF_HUB_DISABLE_TELEMETRY = 1

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# The tests of ort-web skip where there is no npm.
NPM := $(shell command -v npm)
NPM_INSTALL = $(if $(NPM),$(NPM),:) install --silent --ignore-scripts --no-save --no-package-lock --no-audit --prefix
OLDEST = $(abspath $(VENV))/oldest
FLOORS = $(shell sed -nE 's/^ +"(onnxruntime|onnxruntime-genai|openvino)>=([0-9.]+).*/\1==\2/p' pyproject.toml)

.PHONY: demo test test-oldest lint

demo: $(VENV)/.installed
	$(BIN)/narrowcast optimize hf://Xenova/all-MiniLM-L6-v2 --data examples/sentences.txt -o build/demo

test: $(VENV)/.installed-dev $(VENV)/.installed-web
	NODE_PATH=$(abspath $(VENV))/node_modules $(BIN)/pytest --numprocesses 2 --dist worksteal

# The test that is left out is of fp8, which needs ONNX Runtime 1.32.
test-oldest: $(VENV)/.installed-dev
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target $(OLDEST) $(FLOORS)
	$(NPM_INSTALL) $(OLDEST) onnxruntime-web@1.22.0
	PYTHONPATH=$(OLDEST) NODE_PATH=$(OLDEST)/node_modules $(BIN)/pytest -k 'not a_format_without_a_kernel' \
		$(patsubst %,tests/runtimes/test_%.py,targets web fast_forms generation failures narrow_io) \
		tests/search/test_group_search.py tests/api/test_generating.py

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

$(VENV)/.installed-web: $(VENV)/.installed
	$(NPM_INSTALL) $(VENV) onnxruntime-web@1.31
	touch $@

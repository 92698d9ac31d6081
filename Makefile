# TORCH is a version, or any requirement that pip takes: make demo TORCH=2.11.0
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv
NOTEBOOKS ?= $(filter-out %/checkpoint_memory.ipynb,$(wildcard notebooks/*.ipynb))
# For gpu-check: cuda or cpu, the names of the checks to run (all by default), and a factor for its time limits.
DEVICE ?= cuda
CHECKS ?=
TIME_FACTOR ?= 1

BIN := $(VENV)/bin
TORCH_REQUIREMENT := $(if $(filter 0% 1% 2% 3%,$(TORCH)),torch==$(TORCH),$(TORCH))
# The name of this file depends on TORCH, so asking for another version installs again.
INSTALLED := $(VENV)/.installed-$(shell printf %s '$(TORCH)' | cksum | cut -d' ' -f1)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
ESLINT_INSTALLED := node_modules/.installed

# gpu-check runs in the PYTHON that you name. If you name none, DEVICE=cpu uses VENV as the tests do. DEVICE=cuda
# never installs anything: it uses VENV if that has a CUDA build of torch, and else python3.
ifneq ($(origin PYTHON),file)
CHECK_PYTHON = $(PYTHON)
else ifeq ($(DEVICE),cpu)
CHECK_PYTHON = $(BIN)/python
CHECK_NEEDS = $(INSTALLED)
else
VENV_HAS_CUDA = $(shell $(BIN)/python -c 'import torch; print(torch.version.cuda or "")' 2>/dev/null)
CHECK_PYTHON = $(if $(VENV_HAS_CUDA),$(BIN)/python,$(PYTHON))
endif

.PHONY: demo test test-slow gpu-check lint notebooks screenshot lab install

demo: $(INSTALLED)
	$(BIN)/workbench demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

gpu-check: $(CHECK_NEEDS)
	$(CHECK_PYTHON) -m gpu_check --device '$(DEVICE)' --time-factor '$(TIME_FACTOR)' $(CHECKS)

lint: $(INSTALLED) $(ESLINT_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/eslint --max-warnings 0 workbench/views/app

# The notebooks run in a scratch folder, because they write runs and reports.
notebooks: $(INSTALLED)
	scratch=$$(mktemp -d) && cp $(NOTEBOOKS) $$scratch && $(BIN)/jupyter execute $$scratch/*.ipynb && rm -r $$scratch

screenshot: $(INSTALLED)
	$(BIN)/python -m docs.screenshot

lab: $(INSTALLED)
	$(BIN)/jupyter lab notebooks

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH_REQUIREMENT)'
	$(BIN)/pip install --quiet --editable '.[thunder,dev]'
	$(BIN)/python -m compileall -q workbench
	rm -f $(VENV)/.installed-*
	touch $@

$(ESLINT_INSTALLED): package.json package-lock.json
	npm ci --include=dev --ignore-scripts
	touch $@

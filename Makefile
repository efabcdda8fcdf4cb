PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
# The arguments that make an interpreter succeed only if it has that version.
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null

.PHONY: run test test-slurm lint docs benchmark

run: .venv/.run
	$(BIN)/python train.py

test: lint docs
	$(BIN)/python -m pytest -q -n 2

test-slurm: .venv/.dev
	$(BIN)/python -m pytest -q tests/slurm

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks

# An environment that is broken, or has another version, is replaced.
ifneq ($(shell $(BIN)/python $(CHECK_VERSION) && echo current),current)
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg:
	@$(PYTHON) $(CHECK_VERSION) || { \
	  echo "neuromtl needs Python $(PYTHON_VERSION), and '$(PYTHON)' is missing or has another version."; \
	  echo "Install it with 'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)', or from https://www.python.org/downloads/."; \
	  echo "If it is not on PATH, run 'make PYTHON=/path/to/python$(PYTHON_VERSION)'."; \
	  exit 1; } >&2
	$(PYTHON) -m venv --clear .venv

.venv/.run: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

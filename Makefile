PYTHON ?= python3
BIN := .venv/bin
PARALLEL := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: quickstart setup lint test test-slow

quickstart: setup
	$(BIN)/mhrl run quickstart

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "mhrl needs Python 3.15 or later. Name one: make PYTHON=python3.15")'
# Debian and Ubuntu ship Python without ensurepip, and then the host's own pip has to install ours.
	$(PYTHON) -m venv --without-pip .venv
	test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip || $(PYTHON) -m pip --python $(BIN)/python install pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: setup
	$(PARALLEL)

test-slow: setup
	$(PARALLEL) -m slow -k 'not quickstart'
# The quickstart needs every core.
	$(BIN)/pytest -m slow -k quickstart

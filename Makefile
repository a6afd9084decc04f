PYTHON ?= python3
BIN := .venv/bin
# .ci/run passes an empty selection, which takes in the slow tests.
TESTS ?= not slow

.PHONY: install demo test lint docs soak

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/taskdata-train --task multimodal_pretraining

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m '$(TESTS)'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/config_reference.py > docs/config.md

soak: install
	$(BIN)/python -m tests.soak --kills 50

PYTHON ?= python3
BIN := .venv/bin
# .ci/run passes an empty selection, which takes in the slow tests.
TESTS ?= not slow
PLUGINS := $(wildcard plugins/taskdata-*)

.PHONY: servers install demo test lint docs soak bench

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml constraints.txt $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
# Compiling all of transformers and pandas would take longer than the rest of this step.
	$(BIN)/python -m pip install --constraint constraints.txt --no-compile $(PLUGINS:%=--editable %)
# pip leaves editable source uncompiled, which every process pays for if none may write bytecode.
	$(BIN)/python -m compileall -q taskdata
	touch $@

# SeaweedFS, which stands in for S3 in the tests.
servers: .servers/bin/weed

.servers/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers --channel conda-forge seaweedfs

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

bench: install .bench/peers .bench/fairseq
	$(BIN)/python -m benchmarks

.bench/peers:
	$(PYTHON) -m venv $@
	$@/bin/pip install torch==2.14.1 torchvision==0.29.1 spdl==0.8.0 grain==0.2.19 \
		lhotse==1.33.0 soundfile psutil urllib3 || (rm -r $@; false)

# fairseq no longer builds with a current pip or Python, but conda-forge has it ready.
.bench/fairseq:
	micromamba create --yes --prefix $(CURDIR)/$@ --channel conda-forge python=3.10 fairseq=0.12.3 \
		'pytorch=*=cpu*' pysoundfile psutil

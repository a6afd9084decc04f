PYTHON ?= python3
BIN := .venv/bin
# .ci/run passes an empty selection, which takes in the slow tests.
TESTS ?= not slow
PLUGINS := $(wildcard plugins/taskdata-*)
OLD := .floors/bin
FLOOR_TESTS ?= tests/floors.py tests/config/test_load.py tests/training/test_sharding.py \
	tests/cli/test_train.py::test_saving_lets_no_warning_of_torchs_through \
	tests/storage/test_failing_stores.py::test_a_page_of_a_bucket_is_retried_alone \
	tests/modalities/test_fast_paths.py::test_reused_buffers_give_what_torchs_public_function_gives
floor = $(shell sed -nE 's/^ *$(1)>=([0-9.]+).*/\1/p' setup.cfg)

# Libraries that are installed uncompiled would be compiled again by each process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: servers install demo test floors gpu lint docs soak bench

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml constraints.txt $(PLUGINS:=/pyproject.toml)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
# Compiling all of transformers and pandas would take longer than the rest of this step.
	$(BIN)/python -m pip install --constraint constraints.txt --no-compile $(PLUGINS:%=--editable %)
# pip leaves editable source uncompiled, which every process pays for if none may write bytecode.
	$(BIN)/python -m compileall -q taskdata
	touch $@

# For CI. It is built with optimisations that pyenv leaves out, which save a tenth of the tests' time.
.python/bin/python:
	micromamba create --yes --quiet --prefix $(CURDIR)/.python --channel conda-forge python=3.11

# SeaweedFS, which stands in for S3 in the tests.
servers: .servers/bin/weed

.servers/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers --channel conda-forge seaweedfs

# The oldest Python and libraries that setup.cfg allows. PyPI's torch of that age is several GB.
.floors/libraries: setup.cfg
	rm -rf .floors
	micromamba create --yes --quiet --prefix $(CURDIR)/.floors --channel conda-forge pip \
		python=$(call floor,python_requires = ) 'pytorch=$(call floor,torch).0=cpu_generic*'
	sed -nE '/^dev =/q; s/^ +([A-Za-z0-9.-]+)>=([0-9.]+).*/\1==\2/p' setup.cfg > .floors/floors.txt
	$(OLD)/python -m pip install --quiet --no-compile --requirement .floors/floors.txt \
		'hydra-core==1.3.*' hypothesis pytest
	touch $@

demo: install
	$(BIN)/taskdata-train --task multimodal_pretraining

# One more than two cores have room for, since many tests wait for a server or a time-out.
test: install
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m '$(TESTS)'

# Installed from a copy: a build here would rewrite the entry points under a running `make test`.
floors: .floors/libraries
	rm -rf .floors/source && mkdir .floors/source
	cp -R taskdata setup.cfg pyproject.toml README.md .floors/source
	$(OLD)/python -m pip install --quiet --no-index --no-build-isolation .floors/source
	$(OLD)/pytest --quiet -p no:cacheprovider $(FLOOR_TESTS)

# This installs nothing, since it must work with no network and with the machine's own torch.
gpu:
	$(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON)) \
		-m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m docs.config_reference
	$(BIN)/python -m docs.api_reference
	$(BIN)/mkdocs build --strict

soak: install
	$(BIN)/python -m tests.soak --kills 50

bench: install .bench/peers .bench/fairseq
	$(BIN)/python -m benchmarks

.bench/peers:
	$(PYTHON) -m venv $@
	$@/bin/pip install torch==2.14.1 torchvision==0.29.1 spdl==0.8.0 grain==0.2.19 \
		lhotse==1.33.0 megatron-energon==7.4.1 webdataset==1.0.2 zephon==0.2.0 litdata==0.2.78 \
		py-spy==0.4.4 transformers soundfile soxr psutil urllib3 || (rm -r $@; false)

# fairseq no longer builds with a current pip or Python, but conda-forge has it ready.
.bench/fairseq:
	micromamba create --yes --prefix $(CURDIR)/$@ --channel conda-forge python=3.10 fairseq=0.12.3 \
		'pytorch=*=cpu*' pysoundfile psutil

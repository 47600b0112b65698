PYTHON ?= python3
VENV ?= .venv

# The newest CUDA that the driver runs, as 12 or 13. It is empty without a GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
comma := ,
GPU_EXTRAS := $(if $(CUDA),cuda$(CUDA)$(comma)cudnn$(CUDA))
# PyPI's torch is built for CUDA 13 from 2.11 on.
TORCH ?= $(if $(filter 12,$(CUDA)),torch==2.10.0,torch==2.13.0)
PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
KERNELS = $(shell find algos examples tests -name '*.cuh' -not -path '*/build/*')

.PHONY: demo test lint format docs build/installed

demo: $(VENV)/.installed
	$(VENV)/bin/oprkit demo

test: $(VENV)/.installed-tests
	$(VENV)/bin/pytest --quiet --numprocesses auto --maxprocesses 16 $(ARGS)

lint: $(VENV)/.installed-tools build/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	@$(VENV)/bin/clang-format --dry-run --Werror $(KERNELS)
	cd build/installed && $(abspath $(VENV))/bin/mypy --config-file ../../pyproject.toml -p oprkit

format: $(VENV)/.installed-tools
	$(VENV)/bin/ruff format .
	@$(VENV)/bin/clang-format -i $(KERNELS)

docs: $(VENV)/.installed-tools build/installed
	$(VENV)/bin/mkdocs build --strict

# mypy and mkdocstrings cannot follow the editable install, so they read a real one.
build/installed: $(VENV)/.installed
	rm -rf build/installed build/lib
	$(PIP) --no-deps --target $@ .

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.$(if $(CUDA),[$(GPU_EXTRAS)])'
	touch $@

$(VENV)/.installed-tests: $(VENV)/.installed
	$(PIP) '$(TORCH)' --editable '.[test,examples$(if $(CUDA),$(comma)$(GPU_EXTRAS))]'
	touch $@

# Another release of clang-format would format differently.
$(VENV)/.installed-tools: $(VENV)/.installed-tests Makefile
	$(PIP) ruff mypy types-PyYAML 'clang-format==23.1.*' 'mkdocs>=1.6,<2' mkdocstrings-python
	touch $@

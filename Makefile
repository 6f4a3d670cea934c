PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLER ?= $(BIN)/python -m pip install

# The CUDA extra follows the driver. With no driver it is still needed: the tests compile kernels with NVRTC.
CUDA ?= $(if $(shell nvidia-smi 2>/dev/null | grep 'CUDA Version: 12'),cu12,cu13)
# PyPI's builds of recent torch need a CUDA 13 driver.
TORCH ?= $(if $(filter cu12,$(CUDA)),torch==2.10.0,torch==2.13.0)
# The NVRTC that this torch brings, and that the tests' promise of no spilled registers was checked against.
NVRTC ?= $(if $(filter cu12,$(CUDA)),nvidia-cuda-nvrtc-cu12,nvidia-cuda-nvrtc==13.0.*)
# For test-installs: the oldest and the newest Python. uv finds or fetches a version; a path serves too.
PYTHONS ?= 3.11 3.15

.PHONY: run test test-hosts test-installs lint

run: $(INSTALLED)
	$(BIN)/einfold bench --quick

test: $(INSTALLED)
	$(BIN)/pytest -n auto --dist worksteal

test-hosts: $(INSTALLED)-hosts
	$(BIN)/pytest tests/hosts

test-installs: $(INSTALLED)
	EINFOLD_PYTHONS='$(PYTHONS)' $(BIN)/pytest tests/release/test_fresh_installs.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(INSTALLER) --editable '.[bench,dev,$(CUDA)]' '$(TORCH)' '$(NVRTC)'
	touch $@

$(INSTALLED)-hosts: $(INSTALLED)
	$(INSTALLER) --editable '.[hosts]' '$(TORCH)'
	touch $@

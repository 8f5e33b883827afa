# Each target sets up the environment that it needs: .venv, or .venv-peers.
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -type f)
# Byte-compiling all of torch takes longer than compiling the modules that are imported.
PIP_INSTALL := pip install --quiet --no-compile
BENCH_ARGS = --benchmark-only $(if $(DATA),--data "$(DATA)")

.PHONY: demo test lint bench gpu-check bench-peers pyg recbole compile-check

demo: .venv/installed
	$(BIN)/fastmb demo

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/pytest bench/ $(BENCH_ARGS)

# Uses the Python on PATH, since a GPU machine has its own torch and may have no network.
gpu-check:
	PYTHON=$(PYTHON) bench/gpu_check.sh

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/$(PIP_INSTALL) --editable .
	touch $@

.venv/installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/$(PIP_INSTALL) --editable '.[dev,$*]'
	touch .venv/installed .venv/installed-dev $@

# .venv-peers has Python 3.12, torch 2.11 and Triton 3.6, with implicit, PyG, faiss and RecBole.
# If PEER_PYTHON is empty, micromamba installs the interpreter.
PEER_PYTHON ?= $(shell python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null)
PEER_BIN := .venv-peers/bin

bench-peers: .venv-peers/installed
	$(PEER_BIN)/pytest bench/ $(BENCH_ARGS)

pyg: .venv-peers/installed
	$(PEER_BIN)/python examples/pyg_lightgcn.py

recbole: .venv-peers/installed
	$(PEER_BIN)/python examples/recbole_model.py

compile-check: .venv-peers/installed
	$(PEER_BIN)/pytest tests/kernels

$(PEER_BIN)/pip:
	$(if $(PEER_PYTHON),,$(MAKE) .venv-peers/interpreter/bin/python)
	$(or $(PEER_PYTHON),.venv-peers/interpreter/bin/python) -m venv .venv-peers

.venv-peers/interpreter/bin/python:
	@command -v micromamba > /dev/null || \
	  { echo "Set PEER_PYTHON to a Python 3.12 interpreter, or install micromamba." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-peers/interpreter \
	  --override-channels --channel conda-forge python=3.12

# RecBole's own requirements include ray<=2.6.3, which has no wheel for Python 3.12.
.venv-peers/installed-requirements: peer-requirements.txt | $(PEER_BIN)/pip
	$(PEER_BIN)/$(PIP_INSTALL) --requirement $<
	$(PEER_BIN)/$(PIP_INSTALL) --no-deps recbole==1.2.1
	touch $@

# The compiled modules' file names include the Python version, so they coexist with .venv's.
.venv-peers/installed: $(BUILD_INPUTS) .venv-peers/installed-requirements
	$(PEER_BIN)/$(PIP_INSTALL) --no-deps --ignore-requires-python --editable .
	touch $@

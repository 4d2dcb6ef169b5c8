PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
PIP := -m pip install --quiet --constraint constraints.txt

.PHONY: demo install test test-backends test-gpu format bench

demo: .venv/.core
	$(BIN)/rlrollout train quickstart

install: .venv/.all

test: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports
	$(BIN)/pytest --dist loadgroup --numprocesses 3 -m "not backends"

# SkyRL loads saved state only for the SDK that it pins, so that runs everything, and the current SDK the rest.
test-backends: .venv/.all .venv-skyrl/.ready
	PYTHONPATH=$(CURDIR)/.venv-skyrl/sdk $(BIN)/pytest tests/test_backends.py tests/test_vllm.py tests/test_tinker.py
	$(BIN)/pytest tests/test_backends.py -k "tinker and not resumes"

test-gpu: .venv/.all
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no CUDA device.')"
	$(BIN)/pytest tests/test_cuda.py

format: .venv/.all
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python docs/write_keys.py

# ONLY picks benchmarks by name: make bench ONLY="step learning"
bench: .venv/.core .venv-trl/.ready
	$(BIN)/python -m benchmarks $(ONLY)

.venv/.core: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; PyTorch is a large download."
	$(BIN)/python $(PIP) --editable .
	touch $@

.venv/.all: .venv/.core
	$(BIN)/python $(PIP) --editable '.[dev]'
	touch $@

.venv-skyrl/.ready:
	$(PYTHON) -m venv .venv-skyrl
	.venv-skyrl/bin/python -m pip install --quiet 'skyrl[tinker,jax]==0.5.0' uv
	.venv-skyrl/bin/python -m pip install --quiet --no-deps --target .venv-skyrl/sdk tinker==0.27.2
	touch $@

.venv-trl/.ready: benchmarks/peer-requirements.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python -m pip install --quiet --requirement $<
	touch $@

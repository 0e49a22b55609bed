PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint bench gpu soak

demo: .venv/.train
	$(BIN)/convserve demo $(ARGS)

test: .venv/.dev .tools/kserve/.installed
	$(BIN)/pytest --numprocesses 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy convserve handlers training
	$(BIN)/lint-imports

bench: .venv/.bench .tools/mlserver/.installed
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.grpc_calls
	$(BIN)/python -m benchmarks.scoring
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.archives

gpu: .venv/.dev
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/pytest tests/test_gpu.py

soak: .venv/.bench
	$(BIN)/python -m benchmarks.soak $(ARGS)

# KServe's client and MLServer pin older releases of other packages, so each has an environment of its own.
# The client declares Python 3.13 at most, but runs on 3.14. MLServer does not, so it gets conda-forge's 3.12.
.tools/kserve/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --ignore-requires-python --only-binary :all: 'kserve>=0.21'
	touch $@

.tools/mlserver/.installed:
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge python=3.12 pip
	$(@D)/bin/pip install --quiet mlserver onnxruntime
	touch $@

# One stamp per extra, so that each target installs only what it needs, and only once.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[$*]'
	touch $@

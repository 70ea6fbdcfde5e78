PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-tfgnn test-tpu test-install speed lint pretrained

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/tpugraphs demo

# The tests' graphs take longer to compile than to run, so LLVM is told not to optimise.
test: install
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# TensorFlow and the TPU compiler are large, and each gets an environment of its own.
.PRECIOUS: .venv-%/installed
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]" pytest
	touch $@

test-tfgnn: .venv-tfgnn/installed
	TF_USE_LEGACY_KERAS=1 .venv-tfgnn/bin/python -m pytest tests/tfgnn/test_exchange.py

test-tpu: .venv-tpu/installed
	TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu .venv-tpu/bin/python -m pytest tests/tpu/test_estimates.py

test-install:
	.ci/check-install $(PYTHON)

# The peer of benchmarks/speed/ shares no code or packages with us.
.venv-peer/installed:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --quiet torch==2.13.0 torch_geometric
	touch $@

speed: install .venv-peer/installed
	$(BIN)/python -m benchmarks.speed.compare "$(TPUGRAPHS_DATA)" runs/speed

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Trains the shipped models again. TPUGRAPHS_DATA must name the sample: see docs/model-card.md.
PRETRAIN = $(BIN)/tpugraphs train "$(TPUGRAPHS_DATA)/npz/layout/xla/default/train" --overwrite
pretrained: install
	$(PRETRAIN) --out tpugraphs/pretrained/layout
	$(PRETRAIN) --out tpugraphs/pretrained/layout-random --set model.search_signs=false
	rm tpugraphs/pretrained/*/run.json tpugraphs/pretrained/*/metrics.jsonl

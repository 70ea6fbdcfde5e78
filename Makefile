PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo docs test test-slow test-gpu-compiler test-gpu-newest test-tfgnn test-tpu test-lowest test-newest test-install check-maxtext estimate-maxtext speed lint pretrained

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/tpugraphs estimate examples/train_gpt.py --device tpu-v6e:2x4 --by phase -- --batch 64
	$(BIN)/tpugraphs demo

docs: install
	$(BIN)/python -m docs.write_api

# The tests' graphs take longer to compile than to run. So LLVM is told not to optimise, and JAX 0.10
# to use its older emitters, which compile sooner. The many processes that they start reuse bytecode.
unexport PYTHONDONTWRITEBYTECODE
IS_JAX_0_10 = $(shell $(BIN)/python -c "import jaxlib; print(jaxlib.__version__[:5] == '0.10.' or '')")
test: MARKED = not slow
test-slow: MARKED = slow
test test-slow: install
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(if $(IS_JAX_0_10),XLA_FLAGS=--xla_cpu_use_fusion_emitters=false) \
		$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "$(MARKED)"

# TensorFlow, the GPU and TPU compilers, and other versions of our dependencies each get an environment.
.PRECIOUS: .venv-%/installed
.venv-%/installed: .venv/installed
	$(BIN)/uv venv --quiet --clear --python "$(WHICH_PYTHON)" .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* $(PACKAGES)
	$(BIN)/uv pip install --quiet --python .venv-$* pytest
	touch $@

WHICH_PYTHON = $(BIN)/python
PACKAGES = --editable ".[$*]"
.venv-lowest/installed: WHICH_PYTHON = 3.11
.venv-lowest/installed: PACKAGES = --resolution lowest-direct --editable .
.venv-gpu-compiler/installed: PACKAGES = --editable ".[gpu-compiler]" grimp
.venv-newest/installed: WHICH_PYTHON = >=3.13
.venv-newest/installed: PACKAGES = --editable .
.venv-gpu-newest/installed: WHICH_PYTHON = >=3.13
.venv-gpu-newest/installed: PACKAGES = --editable ".[gpu-compiler]"

# The tests that lean on other libraries most, at both ends of the versions that we allow.
AT_BOTH_ENDS = tests/cli/test_outside_files.py tests/data/hlo/test_text.py \
	tests/ranking/models/test_storage.py tests/timing/test_estimate.py \
	tests/ranking/training/test_resume.py::test_every_format_version_still_resumes
# On Python 3.11, `make test` has the lowest JAX, so the tests that lean on JAX need only the newest.
TESTS_lowest = tests/cli/test_commands.py tests/ranking/evaluation/test_crossval.py
TESTS_newest = tests/timing/test_findings.py::test_a_batch_that_every_device_computes \
	tests/data/hlo/test_inlining.py tests/data/hlo/test_programs.py tests/timing/test_host.py \
	tests/timing/test_gpus.py tests/timing/test_pallas.py \
	tests/timing/test_memory.py tests/timing/test_opcodes.py tests/timing/test_sharding.py \
	tests/scripts/test_devices.py 'tests/scripts/test_frameworks.py::test_a_script_gives_its_build[linen]' \
	tests/tuning/test_function.py tests/tuning/test_rewrites.py tests/tuning/test_space.py \
	tests/ranking/training/test_devices.py::test_two_processes_give_the_gradients_and_scores_of_one

test-lowest test-newest: test-%: .venv-%/installed
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-$*/bin/python -m pytest -p no:cacheprovider $(AT_BOTH_ENDS) $(TESTS_$*)

# XLA's GPU compiler changes quickly, so it is tested on the lowest JAX and on the newest.
test-gpu-compiler test-gpu-newest: test-%: .venv-%/installed
	JAX_PLATFORMS=cpu .venv-$*/bin/python -m pytest -p no:cacheprovider tests/gpu_compiler/test_route.py

test-tfgnn: .venv-tfgnn/installed
	TF_USE_LEGACY_KERAS=1 .venv-tfgnn/bin/python -m pytest tests/tfgnn/test_exchange.py

test-tpu: .venv-tpu/installed
	TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu .venv-tpu/bin/python -m pytest tests/tpu/test_estimates.py

test-install:
	.ci/check-install $(PYTHON)

# MaxText's own lists of dependencies are for real devices. These are enough to check, to trace and to estimate.
.venv-maxtext/installed: WHICH_PYTHON = 3.12
.venv-maxtext/installed: PACKAGES = --editable . grimp maxtext==0.2.7 jax==0.12.1 flax==0.12.12 qwix==0.1.10 tokamax==0.0.18 \
	aqtp drjax grain jinja2 ml-collections omegaconf pathwaysutils pillow sentencepiece sympy tiktoken transformers

check-maxtext: install .venv-maxtext/installed
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.maxtext_settings

estimate-maxtext: .venv-maxtext/installed
	JAX_PLATFORMS=cpu unshare --map-root-user --net .venv-maxtext/bin/python -m benchmarks.maxtext_trainer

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

# Trains the shipped models again. It needs TPUGRAPHS_DATA and TPUGRAPHS_TIMINGS: see docs/model-card.md.
PRETRAIN = $(BIN)/tpugraphs train "$(TPUGRAPHS_DATA)/npz/layout/xla/default/train" --overwrite
pretrained: install
	$(PRETRAIN) --out tpugraphs/pretrained/layout --recipe pretrained
	$(PRETRAIN) --out tpugraphs/pretrained/layout-random --recipe pretrained-random
	$(BIN)/tpugraphs train "$(TPUGRAPHS_DATA)/pb/op_tuning_data.pb" --overwrite \
		--out tpugraphs/pretrained/tile --recipe pretrained-tile
	rm -r tpugraphs/pretrained/*/run.json tpugraphs/pretrained/*/metrics.jsonl tpugraphs/pretrained/*/tensorboard
	$(BIN)/python -m benchmarks.pretrain_time

# Needs only Python 3.11 or newer. Pass flags on with ARGS, as in: make train ARGS="--config tribes-0.8b"
PYTHON ?= python3
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt

# CUDA 13 needs driver 580 or newer. With no NVIDIA GPU this is empty, and JAX is installed for the CPU.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda || echo cuda12))

.PHONY: train setup test test-slow test-newest test-gpu lint bench bench-worlds h100 gpu-check

train: .venv/.product
	$(BIN)/python train.py $(ARGS)

setup: .venv/.tests

test: .venv/.tests
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: .venv/.peers $(if $(filter Linux,$(shell uname -s)),.cuda/.compiler)
	$(BIN)/pytest -m slow $(ARGS)

# Both agents from a world to an export, each engine, and the stored formats: with no pins and no torch.
QUICK := tests/examples/test_signalling.py tests/jobs/test_small.py tests/jobs/test_fixtures.py tests/test_api.py \
	tests/models/test_tokenizer.py tests/models/test_kernels.py tests/envs/test_contract.py tests/envs/babyai/test_engine.py tests/envs/diplomacy/test_rules.py

test-newest:
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install --disable-pip-version-check -q -e . pytest pytest-xdist hypothesis minigrid
	.venv-newest/bin/python -c 'import sys, flax, jax; print(sys.version, jax.__version__, flax.__version__)'
	.venv-newest/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder $(QUICK) $(ARGS)

test-gpu: .venv/.tests
	JAX_PLATFORMS=cuda,cpu $(BIN)/pytest tests/gpu $(ARGS)

lint: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-worlds: .venv/.peers
	for name in babyai diplomacy babygrid writing; do $(BIN)/python -m benchmarks.$$name || exit; done

# All that only a GPU can show, at the real 0.8B shape and with no download.
gpu-check: .venv/.tests
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# XLA's CUDA compiler without the libraries that only a GPU needs: 650 MB, for Linux.
h100: .cuda/.compiler
	PYTHONPATH=.cuda $(BIN)/python -m benchmarks.h100 $(ARGS)

.cuda/.compiler: .venv/.product
	jax=$$($(BIN)/python -c 'import jax; print(jax.__version__)') && \
	$(BIN)/python -m pip install --disable-pip-version-check -q --no-deps --upgrade --target .cuda \
		jax-cuda13-plugin==$$jax jax-cuda13-pjrt==$$jax "nvidia-cuda-nvcc==13.0.*" "nvidia-nvvm==13.0.*"
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".$(if $(CUDA),[$(CUDA)])"
	touch $@

# PyPI's torch brings the libraries of CUDA 13, whose files would replace those of CUDA 12.
.venv/.tests: .venv/.product
	$(if $(filter cuda12,$(CUDA)),$(INSTALL) --index-url https://download.pytorch.org/whl/cu126 torch)
	$(INSTALL) -e ".[test,torch,interop,openai,reasoning-gym,textarena,tensorboard,wandb$(CUDA:%=,%)]"
	touch $@

# The peer of benchmarks.writing, with nothing of ours beside it.
.venv-trl/.installed: constraints.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python -m pip install --disable-pip-version-check -q -c constraints.txt torch trl peft
	touch $@

.venv/.peers: .venv/.tests
	$(INSTALL) -e ".[peers]"
	touch $@

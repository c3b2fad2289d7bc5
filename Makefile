VENV ?= .venv
BIN := $(VENV)/bin
LATEST := .venv-latest
OLDEST := .venv-oldest
# The interpreter of Triton 3.6 needs a numpy older than 2.4.
OLDEST_PINS := torch==2.11.0 triton==3.6.0 numpy==2.3.5
# Two files at a time, in the order of tests/durations.json: the longest first.
PYTEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder
# The tests start hundreds of processes, which should not each compile our modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-latest test-kernels test-package reference lint bench setup
.PHONY: test-quick test-durations test-oldest test-interpreter gpu-wheels

# Trains a tiny MoE language model in each host, from the start each time.
demo: setup
	rm -rf runs/demo
	$(BIN)/moe-layers train fairseq_lm_tiny out=runs/demo/fairseq
	$(BIN)/moe-layers train megatron_gpt_tiny out=runs/demo/megatron

test: setup
	$(BIN)/python $(PYTEST)

# For use between commits: the fast tests, and a few cases of each slower one.
test-quick: setup
	$(BIN)/python $(PYTEST) --quick

# `make test`, which also rewrites tests/durations.json. Run it on an idle machine.
test-durations: setup
	$(BIN)/python $(PYTEST) --record-durations

# The Megatron tests on Python 3.12 and the newest supported megatron-core, in a new environment.
test-latest:
	rm -rf $(LATEST)
	tools/setup-venv $(LATEST) 3.12
	$(LATEST)/bin/python $(PYTEST) -m megatron

# The tests on the oldest supported torch and Triton, with Python 3.12. TESTS picks some.
test-oldest:
	PINS="$(OLDEST_PINS)" tools/setup-venv $(OLDEST) 3.12
	$(OLDEST)/bin/python $(PYTEST) $(TESTS)

# Trains each tiny recipe at its own size in Triton's interpreter, where `test` shrinks two.
test-interpreter: setup
	FULL_RECIPES=1 $(BIN)/python -m pytest --timeout 3000 tests/recipes/run/test_triton_training.py

# What tools/gpu_check.py needs on an offline machine that has torch and Python 3.12.
gpu-wheels:
	python=$$(tools/find-python 3.12) && "$$python" tools/gpu_suite/wheels.py gather gpu-wheels

# Compiles every candidate of the tile tables for four cards, where `test` compiles the defaults for two.
test-kernels: setup
	EVERY_TILE=1 $(BIN)/python -m pytest --timeout 3000 tests/moe_layers/kernels/test_triton_compiles.py

# Installs a wheel and a git URL, with pip and with uv, and uses each outside the checkout.
test-package: setup
	$(BIN)/python tools/check_package.py

# What is made from the recipe's keys and from the docstrings.
reference: setup
	$(BIN)/moe-layers recipes --schema >recipes/recipe.schema.json
	$(BIN)/moe-layers recipes --keys >docs/keys.md
	$(BIN)/python tools/api_reference.py >docs/api.md

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python benchmarks/moe.py
	$(BIN)/python benchmarks/attention.py

setup:
	@tools/setup-venv $(VENV) 3.11 3.12

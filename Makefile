VENV ?= .venv
BIN := $(VENV)/bin
# Runs a Python on emulated GPUs. Without it, the GPU tests take real ones, or skip.
EMULATOR ?= $(wildcard ../shared/fakegpu/run)
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
WANTED := $(strip $(shell cat .python-version))
FOUND := $(shell $(BIN)/python -c "import sys; print('%d.%d' % sys.version_info[:2])" 2> /dev/null)

.PHONY: demo test test-slow lint bench-setup

demo: $(VENV)/.installed
	$(BIN)/python train.py

test test-slow: export OMP_NUM_THREADS = 1

test: $(VENV)/.installed
	$(PYTEST) -m 'not slow and not gpu'

test-slow: $(VENV)/.installed
	$(PYTEST) -m 'slow and not gpu'
	FAKE_GPUS=2 $(EMULATOR) $(PYTEST) -m gpu

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-setup: $(VENV)/.installed
	$(BIN)/python -m pip install --editable '.[bench]'

# An environment that is missing, or was made with another Python, is made anew.
ifneq ($(FOUND),$(WANTED))
.PHONY: $(VENV)/.installed
endif

$(VENV)/.installed: pyproject.toml
ifneq ($(FOUND),$(WANTED))
	@python=$$(bash .ci/find-python) && echo "Making $(VENV) with $$python" && \
		"$$python" -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)
endif
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

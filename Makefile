PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints/pinned.txt
ARM_PAIRS ?= cortex-a53:buffer cortex-a76:mmap max:file

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint $(CONSTRAINTS)

.PHONY: demo test setup-arm test-arm test-vendors test-pretrained test-newest test-across lint bench fuzz

demo: $(VENV)/.runtime
	mkdir -p build
	$(BIN)/ptec compile examples/demo.py:build -o build/demo.pte
	$(BIN)/ptec run build/demo.pte
	$(BIN)/ptec check build/demo.pte examples/demo.py:build

# One thread for each worker, or they fight over the cores.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

setup-arm: $(VENV)/.runtime
	$(BIN)/ptec setup-arm

# Each test that runs a file meets each core and each loader. ARM_TESTS takes pytest's arguments, to run fewer.
test-arm: $(VENV)/.dev setup-arm
	for pair in $(ARM_PAIRS); do \
		OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --cpu $${pair%:*} --loader $${pair#*:} $(ARM_TESTS) || exit; \
	done

test-vendors: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.vendors build/vendors

test-pretrained: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/hf/tasks/every_family.py tests/hf/tasks/pretrained.py

test-newest:
	$(MAKE) test VENV=.venv-newest CONSTRAINTS=constraints/newest.txt

# Files compiled under each pair of torch and executorch, run on both runtimes.
test-across: $(VENV)/.dev
	$(MAKE) .venv-newest/.dev VENV=.venv-newest CONSTRAINTS=constraints/newest.txt
	for step in write run; do for venv in $(VENV) .venv-newest; do \
		$$venv/bin/python -m tests.across $$step build/across || exit; \
	done; done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.run
	$(BIN)/python -m benchmarks.quantized
	$(BIN)/python -m benchmarks.language
	$(BIN)/python -m benchmarks.state
	$(BIN)/python -m benchmarks.speech
	$(BIN)/python -m benchmarks.cells

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzz 2000
	$(BIN)/python -m tests.fuzz.python 500

# Each stamp file records that a set of extras is installed.
$(VENV)/.runtime: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[runtime]"
	touch $@

# Only torchaudio's pure-Python models are used, so it must have no say in which torch is installed.
$(VENV)/.dev: $(VENV)/.runtime
	$(INSTALL) --editable ".[runtime,hf,dev]"
	$(INSTALL) --editable ".[arm]" || echo "Arm's tools are not to be had here, so their tests will be skipped."
	$(INSTALL) --no-deps torchaudio==2.11.0
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) --editable ".[runtime,hf,bench]"
	touch $@

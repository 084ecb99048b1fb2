# Each target makes what it needs of the virtual environment, from the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
TRANSFORMERS_4 := $(VENV)/transformers-4
MEGATRON_CORE := $(VENV)/megatron-core
TRL := $(VENV)/trl
BASELINE_REVISION := 86579a5
BASELINE := $(VENV)/baseline-$(BASELINE_REVISION)
CHATS ?= $(MEGATRON_LITE_REFERENCE_DIR)/data/sft_messages.jsonl
COMPLETIONS ?= $(MEGATRON_LITE_REFERENCE_DIR)/data/sft_prompt_completion.jsonl
TEXT ?= $(MEGATRON_LITE_REFERENCE_DIR)/data/pretrain_shakespeare.jsonl

.PHONY: install demo test test-slow test-all lint check-install bench bench-scale gpu-check clean

install: $(VENV)/installed

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py --output demo-output

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed-dev $(TRANSFORMERS_4)/installed $(MEGATRON_CORE)/installed
	MEGATRON_LITE_TRANSFORMERS_4=$(TRANSFORMERS_4) MEGATRON_LITE_MEGATRON_CORE=$(MEGATRON_CORE) \
		$(PYTEST) -m slow

test-all: test test-slow

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install:
	PYTHON=$(PYTHON) bash .ci/check-install

# PARTS="sft dpo" runs only those.
bench: $(VENV)/installed-dev $(TRL)/installed $(BASELINE)/installed
	PYTHONPATH=$(abspath $(TRL)) $(BIN)/python -m benchmarks $(PARTS) --chats "$(CHATS)" \
		--completions "$(COMPLETIONS)" --text "$(TEXT)" --baseline $(BASELINE)

bench-scale: $(VENV)/installed
	$(BIN)/python -m benchmarks $(PARTS) --chats "$(CHATS)" --scale

# On the Python that is there, installing nothing: GPU nodes often have no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(PARTS)

clean:
	rm -rf $(VENV) build dist demo-output *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: setup.py constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable ".[dev]"
	touch $@

# Exports must load in transformers 4 too. It gets its own dependencies, and borrows our torch.
$(TRANSFORMERS_4)/installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-warn-conflicts --target $(TRANSFORMERS_4) \
		transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
	touch $@

# Exports must load in Megatron. Its wheel is for Python 3.12, but the tests use no compiled part.
$(MEGATRON_CORE)/installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(MEGATRON_CORE) \
		--python-version 3.12 --only-binary :all: --ignore-requires-python megatron-core==0.21.0
	touch $@

# TRL is a peer of the benchmarks only. These are the packages it needs that `.[dev]` lacks.
$(TRL)/installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(TRL) trl==1.20.0 \
		datasets==5.2.0 dill==0.4.1 multiprocess==0.70.19 pandas==3.1.2 python-dateutil==4.0.0 \
		tzdata==2026.6
	touch $@

# The last revision without the fused kernels, which the kernel counts are compared with.
$(BASELINE)/installed: | $(BIN)/python
	mkdir -p $(BASELINE)
	git archive $(BASELINE_REVISION) megatron_lite | tar -x -C $(BASELINE)
	touch $@

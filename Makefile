PYTHON ?= python3
# `make LOCK=` takes the newest releases instead, for a Python or a platform that the locked ones do not support.
LOCK ?= requirements.lock
BIN := .venv/bin
INSTALL := $(BIN)/pip install $(if $(LOCK),--constraint $(LOCK))
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test test-slow lint docs serve-docs gpu-check lock

demo: .venv/installed  # a new folder each time: a finished run is never overwritten
	$(BIN)/python train.py --config configs/demo.yaml --output $(DEMO)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-dev  # into site/
	$(BIN)/mkdocs build --strict

serve-docs: .venv/installed-dev
	$(BIN)/mkdocs serve

gpu-check: .venv/installed-dev  # CIFAR100=DATA.yaml [CIFAR10=DATA.yaml] [OPTIONS=--rehearse]; see docs/clusters.md
	$(BIN)/python benchmarks/gpu_check.py $(if $(CIFAR100),--cifar100 "$(CIFAR100)") $(if $(CIFAR10),--cifar10 "$(CIFAR10)") $(OPTIONS)

# The CUDA libraries are left out, as each build of torch names its own.
pin = { echo '\# Written by `make lock`. Do not edit.'; $(BIN)/pip list --format freeze \
	| grep -viE '^(ltood==|pip==|triton==|nvidia[-_]|cuda[-_])' | sed 's/+.*//' | tr 'A-Z_' 'a-z-' | LC_ALL=C sort; } > $(1)

lock:  # makes .venv anew from the newest releases, and pins them
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --editable .
	$(call pin,docker/constraints.txt)
	$(BIN)/pip install --constraint docker/constraints.txt --editable '.[dev]'
	$(call pin,requirements.lock)
	touch .venv/installed .venv/installed-dev

.venv/installed: pyproject.toml requirements.txt $(LOCK)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ltood needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test lint gpu-check

demo: .venv/installed  # a new folder each time: a finished run is never overwritten
	$(BIN)/python train.py --config configs/demo.yaml --output $(DEMO)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: .venv/installed-dev  # CIFAR100=DATA.yaml [CIFAR10=DATA.yaml] [OPTIONS=--rehearse]; see docs/clusters.md
	$(BIN)/python benchmarks/gpu_check.py $(if $(CIFAR100),--cifar100 "$(CIFAR100)") $(if $(CIFAR10),--cifar10 "$(CIFAR10)") $(OPTIONS)

.venv/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ltood needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable '.[dev]'
	touch $@

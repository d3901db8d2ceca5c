PYTHON ?= python3
BIN := .venv/bin
BLAZEFL ?= .venv-blazefl
QUICK := $(addprefix tests/,core config compression pipeline simulation server)

# The theme otherwise prints a notice about its successor on every build.
export NO_MKDOCS_2_WARNING := 1

.PHONY: demo test quick slow lint pytest docs serve-docs cuda blazefl install

demo: install
	$(BIN)/fedplat bench demo

test: lint docs pytest

quick: install
	$(BIN)/pytest -n 2 $(QUICK)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

slow: install
	$(BIN)/pytest -n 2 -m slow

docs: install
	$(BIN)/mkdocs build

serve-docs: install
	$(BIN)/mkdocs serve

cuda: install
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch sees no GPU.")'
	$(BIN)/pytest -k cuda
	$(BIN)/python benchmarks/speed.py --peers loop --set engine.device=cuda

# An environment for one peer of benchmarks/speed.py. BlazeFL is quickest on free-threaded Python, which it needs at 3.14.
blazefl:
	test -e $(BLAZEFL)/bin/python || micromamba create --yes --quiet --prefix $(abspath $(BLAZEFL)) \
		--override-channels --channel conda-forge 'python=3.14.*=*cp314t' pip
	$(BLAZEFL)/bin/python -m pip install --quiet --constraint constraints.txt torch 'blazefl[contrib,reproducibility]'

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedplat needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

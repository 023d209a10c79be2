PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test lint export lab benchmark figures lessons docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/twoview demo

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two workers of one thread each: threads that outnumber the cores stall one another.
test: export OMP_NUM_THREADS = 1
test: export MPLBACKEND = Agg
test: export TWOVIEW_CACHE = $(CURDIR)/.venv/test-cache
test: lint
	$(BIN)/nbdev_test --n-workers 2
	$(BIN)/pytest --numprocesses 2

export: install
	$(BIN)/ruff format
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

lab: install
	$(BIN)/jupyter lab nbs

benchmark: install
	$(BIN)/python -m benchmarks

figures: install
	bash figures/remake.sh

lessons: install
	bash figures/lessons.sh

docs: install
	$(BIN)/python docs/site/build.py
